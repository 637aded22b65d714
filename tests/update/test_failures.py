"""A step is all or nothing: after any exception the model is as it was, and a retry is right."""

import contextlib
import gc
import itertools
import random
import sys
import weakref

import pytest
import torch

import policyhead as ph
from tests.support import alone, architectures, models
from tests.support.architectures import DATA, check
from tests.support.interrupts import interrupted, picture
from tests.support.marks import slow
from tests.support.models import assert_same

transformers = pytest.importorskip("transformers")
SMALL = ph.Packing(max_tokens=10)


def step(model, objective=None, data=DATA, **options):
    objective, options = objective or ph.objectives.dapo(), {"packing": SMALL} | options
    return ph.forward_backward(model, ph.Rollouts(**data), objective, **options)


@contextlib.contextmanager
def out_of_memory(model, number):
    """From the backward of that pass on, once every other parameter has had its share."""
    passes = itertools.count(1)

    def fail(_):
        if next(passes) >= number:
            raise torch.OutOfMemoryError

    embedding = model.get_input_embeddings().weight
    with embedding.register_hook(fail), pytest.raises(torch.OutOfMemoryError):
        yield


def test_a_retry_after_running_out_of_memory_is_right():
    model = models.build(num_hidden_layers=2)
    truth = alone.update(model, DATA)
    with out_of_memory(model, 3):
        step(model)
    assert all(p.grad is None for p in model.parameters())
    check(model, truth, tolerance=1e-5, packing=ph.Packing(max_tokens=8))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_that_were_there_are_refused_until_they_are_cleared(set_to_none):
    model = models.build()
    truth, optimizer = alone.update(model, DATA), torch.optim.SGD(model.parameters(), lr=1.0)
    weights = [p.detach().clone() for p in model.parameters()]
    step(model)
    with out_of_memory(model, 2):
        step(model)
    for refuses in lambda: step(model), optimizer.step:
        with pytest.raises(RuntimeError, match="Clear them with zero_grad"):
            refuses()
    assert all(map(torch.equal, weights, model.parameters()))
    optimizer.zero_grad(set_to_none)
    check(model, truth, tolerance=1e-5)
    optimizer.step()


def test_a_failure_before_any_backward_keeps_the_gradients_that_were_there():
    model = models.build()
    truth = alone.update(model, DATA)[1]
    step(model)
    with pytest.raises(ValueError, match="with_kl needs"):
        step(model, ph.objectives.with_kl(ph.objectives.dapo(), 0.1))
    with pytest.raises(ValueError, match="must backpropagate the loss"):
        step(model, backward=lambda loss: None)
    step(model)
    assert_same(alone.taken(model), [2 * x for x in truth], 1e-5)


@pytest.mark.parametrize("scope", ["token", "batch"])
def test_an_objectives_own_parameter_keeps_no_part_of_a_gradient(scope):
    model, own = models.build(), torch.ones((), requires_grad=True, device=models.DEVICE)
    with out_of_memory(model, 3):
        step(model, ph.Objective(lambda t: own * t.logp, reduction="sum", scope=scope))
    assert own.grad is None


def test_a_pass_whose_attention_ignores_the_tree_is_refused():
    model = models.build(num_hidden_layers=2)
    step(model)
    model.zero_grad()

    class Stubborn:
        """A config that somebody keeps for one layer, and in which we cannot set our attention."""

        _attn_implementation = "without a mask"

    def unmasked(module, query, key, value, mask, **_):
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("without a mask", unmasked)
    model.model.layers[1].self_attn.config = Stubborn()
    with pytest.raises(RuntimeError, match=r"only 1 of .* 2 layers"):
        step(model, packing=None)
    assert all(p.grad is None for p in model.parameters())


def test_a_stale_sampler_that_the_first_pass_shows_costs_no_gradient():
    model = models.build()
    truth = alone.update(model, DATA)[1]
    step(model)
    with pytest.raises(ValueError, match="trained as if they were on-policy"):
        step(
            model, data=DATA | {"sampler_logp": [[-30.0] * len(x) for x in DATA["completion_ids"]]}
        )
    assert_same(alone.taken(model), truth, 1e-5)


@pytest.mark.parametrize("backend", ["torch", slow("triton")])
def test_a_step_keeps_nothing_alive_for_the_garbage_collector(backend):
    pytest.importorskip(backend)
    model, teacher = models.build("qwen3"), models.build()
    options = {"data": alone.FIXTURE, "compute": ph.Compute(backend=backend), "packing": None}
    step(model, ph.objectives.distill(), teacher=teacher, **options)  # the trials, which are rare
    gc.collect()
    gc.disable()
    try:
        step(model, ph.objectives.distill(), teacher=teacher, **options)
        gone = [
            weakref.ref(x) for x in (model.lm_head.weight.grad, model.model.layers[0].mlp, teacher)
        ]
        del model, teacher
        assert [reference() for reference in gone] == [None] * 3
    finally:
        gc.enable()


def checkpointed(model):
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    return model


def whole_update():
    model = checkpointed(models.build("qwen3", "cpu"))
    return model, lambda: step(model, data=alone.FIXTURE)


def hybrid():
    pytest.importorskip("tree_recurrence")
    kinds = ["conv", "full_attention"]
    model = architectures.build("lfm2", num_hidden_layers=2, layer_types=kinds).cpu()
    return model, lambda: step(model, data=alone.FIXTURE)


def with_a_trial():
    model, flags = models.build(device="cpu"), itertools.count(1.5)

    def work():
        model.model.norm.flag = next(flags)  # a change to the model, which is then tried again
        step(model, data=alone.FIXTURE)

    return model, work


def shared_call():
    model = ph.patch(checkpointed(models.build(device="cpu")), packing=ph.Packing())
    ids = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]])

    def work():
        scores = model(ids, policyhead=lambda x, head: ph.linear_logprobs(x, head, ids))
        model.losses.append(scores.logp.sum())

    model.losses = []
    return model, work


@pytest.mark.parametrize("method", ["__enter__", "__exit__"])
def test_a_ctrl_c_while_torch_has_set_a_mode_aside_leaves_none_behind(method):
    def interrupt(frame, event, _):
        manager = frame.f_locals.get("self") if frame.f_code.co_name == method else None
        is_torchs = (
            getattr(getattr(manager, "gen", None), "__name__", "") == "_pop_mode_temporarily"
        )
        if is_torchs and event == {"__enter__": "c_return", "__exit__": "call"}[method]:
            raise KeyboardInterrupt

    model, work = with_a_trial()
    before = picture(model)
    try:
        sys.setprofile(interrupt)
        with pytest.raises((KeyboardInterrupt, RuntimeError)):
            work()
    finally:
        sys.setprofile(None)
    gc.collect()
    assert picture(model)[-1] == before[-1]


def test_an_error_inside_a_checkpointed_layer_takes_no_later_hooks_away(monkeypatch):
    model, work = shared_call()
    work()
    monkeypatch.setattr(torch.nn.functional, "silu", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        work()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        del caught
        gc.collect()
        model.lm_head.weight.exp()
    assert len(saved) == 1


@pytest.mark.parametrize(
    ("make", "tries"),
    [
        (whole_update, 100),
        slow(whole_update, 700),
        slow(hybrid, 300),
        slow(with_a_trial, 200),
        slow(shared_call, 800),
    ],
)
def test_a_ctrl_c_at_any_moment_leaves_every_later_step_right(make, tries):
    def gradients():
        if losses := getattr(model, "losses", None):
            losses.pop().backward()
        return alone.taken(model)

    (model, work), draw, failures = make(), random.Random(tries), 0
    work()
    truth, before = gradients(), picture(model)
    moments, _ = interrupted(work)
    gradients()
    for number in range(tries):
        # The edges of a call, where things are put on and taken off, get as many as its middle.
        edge = draw.randrange(moments // 10)
        moment = draw.choice(
            [edge, moments - edge, draw.randrange(moments), draw.randrange(moments)]
        )
        _, error = interrupted(work, moment)
        failures += error is not None
        if error is None:
            gradients()
        assert all(p.grad is None for p in model.parameters()), moment
        assert picture(model) == before, moment
        if number % 4 == 0 or make is whole_update:
            work()
            assert all(map(torch.equal, gradients(), truth)), moment
    assert failures > 0.9 * tries
