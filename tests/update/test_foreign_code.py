"""Hooks and layers of the user's own get the right gradient, however neutral they are at first."""

import contextlib
import warnings

import pytest
import torch

import policyhead as ph
from tests.support import alone, models
from tests.support.architectures import DATA, check
from tests.support.marks import cases

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:policyhead")
EVERY_MODULE = torch.nn.modules.module


def layout_of(model, **options):
    """That of a step, which must be right."""
    return check(model, alone.update(model, DATA), tolerance=1e-5, **options).work.layout


def with_bias(size, is_trained=True):
    model = models.build(num_hidden_layers=2)
    model.bias = torch.nn.Parameter(torch.zeros(size, device=models.DEVICE), is_trained)
    return model


def on_the_head(model):
    return model.lm_head.register_forward_hook(lambda module, args, z: z + model.bias)


def on_every_module(model):
    return EVERY_MODULE.register_module_forward_hook(
        lambda module, args, z: z + model.bias if module is model.lm_head else None
    )


def on_the_model(model):
    def add(module, args, out):
        out.logits = out.logits + model.bias

    return model.register_forward_hook(add)


def in_the_forward(model):
    own, bias = model.forward, model.bias

    def forward(*args, **keywords):
        out = own(*args, **keywords)
        out.logits = out.logits + bias
        return out

    model.forward = forward
    return contextlib.nullcontext()


@pytest.mark.parametrize("add", [on_the_head, on_every_module, on_the_model, in_the_forward])
@pytest.mark.parametrize("is_trained", [True, False])
def test_a_logit_bias_that_starts_at_zero(add, is_trained):
    model = with_bias(models.VOCAB, is_trained)
    with add(model):
        layout_of(model)
        torch.nn.init.normal_(model.bias)
        layout_of(model)


def test_a_hook_on_the_heads_gradient():
    model = models.build()
    model.lm_head.register_full_backward_pre_hook(lambda module, grads: (2 * grads[0],))
    assert layout_of(model) == "alone"


def damp_the_first_token(grad):
    return torch.cat([grad[:, :1] / 2, grad[:, 1:]], 1)


@pytest.mark.parametrize("by_tensor", [False, True])
def test_a_hook_on_a_layers_gradient(by_tensor):
    def hook_the_output(module, args, states):
        if states.requires_grad:
            states.register_hook(damp_the_first_token)

    mlp = (model := models.build(num_hidden_layers=2)).model.layers[0].mlp
    assert layout_of(model) == "tree"
    if by_tensor:
        mlp.register_forward_hook(hook_the_output)
    else:
        mlp.register_full_backward_pre_hook(lambda _, grads: (damp_the_first_token(grads[0]),))
    assert layout_of(model) == "alone"


def test_a_slice_that_spans_the_trials_rows_but_not_the_steps():
    model, data = models.build(num_hidden_layers=2), alone.random_rollouts(0, longest=20)

    def steer(module, args, states):
        states[:, :32] += 1

    model.model.layers[0].mlp.register_forward_hook(steer)
    assert check(model, alone.update(model, data), data, 1e-5).work.layout == "alone"


@pytest.mark.parametrize("add", [on_the_head, on_every_module, in_the_forward])
def test_a_patched_call_refuses_a_logit_bias_that_starts_at_zero(add):
    model, data = with_bias(models.VOCAB), models.Rollouts()
    with add(model), pytest.raises(ValueError, match="cannot serve"):
        data.loss(ph.patch(model), "logprobs")


def test_a_patched_call_confirms_a_foreign_forward_every_time():
    model, data = with_bias(models.VOCAB, is_trained=False), models.Rollouts()
    in_the_forward(model)
    data.loss(ph.patch(model), "logprobs")
    torch.nn.init.normal_(model.bias)
    with pytest.raises(ValueError, match="cannot serve"):
        data.loss(model, "logprobs")


def first_token(states, bias):
    states = states.clone()
    states[:, 0] += bias
    return states


def last_token_in_place(states, bias):
    states[:, -1].add_(bias)


def by_a_mask(states, bias):
    places = torch.arange(states.shape[1], device=states.device)
    return states + (places == places[-1])[:, None] * bias


def by_index(states, bias):
    first = torch.zeros(1, dtype=torch.long, device=states.device)
    return states.index_add(1, first, bias.expand(len(states), 1, -1))


STEERING = {
    "the first token": (first_token, "alone"),
    "the last token, in place": (last_token_in_place, "alone"),
    "a mask": (by_a_mask, "alone"),
    "an index": (by_index, "alone"),
    "a table of places": (lambda x, bias: x + bias.repeat(8)[: x.shape[1], None], "alone"),
    "the row's mean": (lambda x, bias: x + bias * x.mean(1, keepdim=True), "alone"),
    "every token": (lambda x, bias: x + bias.to(x), "tree"),
    "every token's own norm": (lambda x, bias: x + bias * x.norm(dim=-1, keepdim=True), "tree"),
}


@cases(("steer", "layout"), STEERING)
@pytest.mark.parametrize("is_trained", [True, False])
def test_a_hook_on_a_layer_that_starts_at_zero(steer, layout, is_trained):
    model = with_bias(32, is_trained)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, x: steer(x, model.bias))
    assert layout_of(model) == layout
    torch.nn.init.normal_(model.bias)
    assert layout_of(model) == layout


def test_a_subclass_of_a_layer_that_starts_at_zero():
    model = with_bias(32)
    mlp = model.model.layers[0].mlp

    class Steered(type(mlp)):
        def forward(self, states):
            return first_token(super().forward(states), model.bias)

    mlp.__class__ = Steered
    assert layout_of(model) == "alone"


def switched(model):
    """A hook that does nothing until its switch holds something."""
    switch = []
    model.model.layers[0].mlp.register_forward_hook(
        lambda module, args, x: first_token(x, 1.0) if switch else None
    )
    return switch


def test_a_hook_that_is_switched_on_later():
    switch = switched(model := models.build(num_hidden_layers=2))
    assert layout_of(model) == "tree"
    switch.append(True)
    with pytest.warns(UserWarning, match=r"test_foreign_code.py:\d+ changes its states"):
        assert layout_of(model) == "alone"
    model.model.layers[0].mlp._forward_hooks.clear()
    assert layout_of(model) == "tree"


def test_a_hook_that_is_switched_on_later_in_a_patched_call():
    model, data = (
        ph.patch(models.build(num_hidden_layers=2), packing=ph.Packing()),
        models.Rollouts(),
    )
    switch = switched(model)
    data.loss(model, "logprobs")
    switch.append(True)
    expected = models.gradients(model, data.loss(model, "logits"))
    models.assert_same(models.gradients(model, data.loss(model, "logprobs")), expected)


def test_hooks_that_only_look_cost_no_token():
    model, total, seen = models.build(num_hidden_layers=2), torch.zeros(2, device=models.DEVICE), []

    def look(module, args, states):
        total[0] += states.detach().float()[:, -1].norm()
        if len(seen) % 5 == 4:  # a branch that the trial may not take
            total[1].add_(states.detach().max())
        seen.append(states.shape[1])

    truth = alone.update(model, alone.FIXTURE)
    model.model.layers[0].register_forward_hook(look)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(6):
            check(model, truth, alone.FIXTURE, 1e-5)
    assert seen[-6:] == [11] * 6
