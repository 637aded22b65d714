"""Other threads, models and graphs do not notice a step, and it does not notice them."""

import concurrent.futures
import copy
import pickle
import threading

import pytest
import torch

import policyhead as ph
from tests.support import alone, architectures, models
from tests.support.architectures import DATA, check
from tests.support.interrupts import picture
from tests.support.models import assert_same

pytest.importorskip("transformers")
pytest.importorskip("triton")
FUSED = ph.Compute(backend="triton")
IDS = torch.tensor([[5, 6, 7, 8], [0, 0, 9, 3]], device=models.DEVICE)


def in_a_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def meanwhile(model, work):
    """A list of what `work` gives in another thread, from the middle of each of our forwards."""
    results, main = [], threading.get_ident()

    def pause(module, args):
        if threading.get_ident() == main and torch._C._current_autograd_node() is None:
            results.append(in_a_thread(work))

    model.base_model.layers[-1].register_forward_pre_hook(pause)
    return results


def test_a_plain_forward_in_another_thread_is_plain():
    model = models.build("qwen3", num_hidden_layers=2)
    truth, expected = alone.update(model, DATA), model(IDS, attention_mask=IDS > 0).logits
    results = meanwhile(model, lambda: model(IDS, attention_mask=IDS > 0).logits)
    assert check(model, truth, tolerance=1e-5, compute=FUSED).work.layout == "tree"
    assert len(results) > 3  # in the trial too
    assert all(torch.equal(logits, expected) for logits in results)


@pytest.mark.parametrize("how", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_made_during_a_pass_is_an_ordinary_model(how):
    model, twins = models.build("qwen3"), []
    truth, expected = alone.update(model, DATA), picture(model)

    def fn(tokens):
        twins.append(how(model))
        return -tokens.advantages * tokens.logp

    objective = ph.Objective(fn, reduction="token_mean", scope="token")
    ph.forward_backward(model, ph.Rollouts(**DATA), objective, compute=FUSED)
    assert picture(twins[0]) == expected
    twins[0].zero_grad()
    check(twins[0], truth, tolerance=1e-5)


def test_a_second_step_on_the_same_model_is_refused():
    model = models.build()
    truth = alone.update(model, DATA)

    def score():
        with pytest.raises(RuntimeError, match="in another thread"):
            ph.score(model, ph.Rollouts(**DATA))

    refusals = meanwhile(model, score)
    check(model, truth, tolerance=1e-5)
    assert refusals


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text", "qwen3"])
@pytest.mark.parametrize("first_out", ["policy", "reference"])
def test_a_reference_is_scored_in_a_thread_beside_the_policys_step(name, first_out):
    """Either may leave first, and the two may even share one config."""
    pytest.importorskip("tree_recurrence")
    if name == "lfm2" and not models.is_recent():
        pytest.skip("an older transformers builds it otherwise")
    policy = architectures.build(name).train()
    reference = copy.deepcopy(policy, {id(policy.config): policy.config})
    policy.gradient_checkpointing_enable({"use_reentrant": False})
    truth, before = alone.update(policy, DATA), picture(policy)[1:]
    is_inside, may_go, rollouts = threading.Event(), threading.Event(), ph.Rollouts(**DATA)

    def wait(*_):
        if threading.current_thread() is not threading.main_thread():
            is_inside.set()
            assert may_go.wait(60)

    def backward(loss):
        if first_out == "reference":
            may_go.set()
            scoring.result()
        loss.backward()

    reference.base_model.layers[0].register_forward_pre_hook(wait)
    for model in policy, reference:  # trials take turns, so the one would wait for the other
        ph.score(model, rollouts)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        scoring = pool.submit(ph.score, reference, rollouts)
        assert is_inside.wait(60)
        try:
            assert check(policy, truth, backward=backward).work.layout == "tree"
        finally:
            may_go.set()
    scores = torch.cat([x.logp for x in scoring.result()]).double().cpu()
    torch.testing.assert_close(scores, torch.cat(truth[0]), atol=1e-4, rtol=0)
    assert picture(policy)[1:] == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_another_checkpointed_graph_may_be_backpropagated_inside_a_step(reentrant):
    model = models.build("qwen3").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    truth = alone.update(model, alone.FIXTURE)[1]
    other = models.gradients(model, model(IDS).logits.square().mean())
    model.zero_grad()
    extra = model(IDS).logits.square().mean()
    ph.forward_backward(
        model, ph.Rollouts(**alone.FIXTURE), ph.objectives.dapo(), compute=FUSED,
        backward=lambda loss: (loss + extra).backward(),
    )  # fmt: skip
    assert_same(alone.taken(model), [a + b for a, b in zip(truth, other, strict=True)], 1e-5)
