"""A pass runs RMS norms and the rotary embedding as one kernel each, with the same result."""

import collections
import contextlib
import copy
import functools
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

import policyhead as ph
from tests.support import alone, architectures, models
from tests.support.marks import cases, slow

pytest.importorskip("transformers")
pytest.importorskip("triton")

from transformers.models.llama import modeling_llama

from policyhead._hf import formulas

TRITON = ph.Compute(backend="triton")


@contextlib.contextmanager
def spelt_out():
    """Counts the operations by which transformers' own norms and rotary embedding are known."""
    counts = collections.Counter()

    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.rsqrt:
                counts["norm"] += 1
            elif func is torch.Tensor.neg and args[0].dim() == 4:
                counts["rotary"] += 1
            return func(*args, **kwargs or {})

    with Counting():
        yield counts


def left_unfused(model, compute=TRITON, **options):
    """Checks the update, and says which kinds of layer still ran as transformers spells them."""
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start with equal weights, which would hide a fault
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    truth = alone.update(model, architectures.DATA)
    architectures.check(model, truth, compute=compute, **options)
    with spelt_out() as counts:
        ph.score(model, ph.Rollouts(**architectures.DATA), compute=compute, **options)
    return set(counts)


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("qwen3", set()),
        ("gemma3_text", set()),  # it adds 1 to its norms' weights
        ("glm4_moe", set()),  # it rotates half of a head
        slow("olmo2", set()),  # it rounds after the weight, and rounds its rotated results
        slow("glm4", {"rotary"}),  # it rotates neighbours, not halves
    ],
)
def test_an_architecture_keeps_its_gradient(name, left):
    assert left_unfused(architectures.build(name, num_hidden_layers=1, layer_types=None)) == left


@pytest.mark.parametrize("reentrant", [False, slow(True)])
def test_checkpointing_runs_the_same_layers_again(reentrant):
    model = models.build("qwen3").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert not left_unfused(model)


@pytest.mark.parametrize("reentrant", [False, slow(True)])
def test_sharing_within_a_call_is_fused_beside_a_plain_call_in_one_backward(reentrant):
    model, data = models.build("qwen3").train(), models.Rollouts()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    whole = {"attention_mask": None}  # with nothing to share, which is fused all the same

    def loss(way):
        return data.loss(model, way) + data.loss(model, "logits") + data.loss(model, way, **whole)

    expected = models.gradients(model, loss("logits"))
    ph.patch(model, compute=TRITON, packing=ph.Packing())
    models.assert_same(models.gradients(model, loss("logprobs")), expected)
    with spelt_out() as counts:
        data.loss(model, "logprobs"), data.loss(model, "logprobs", **whole)
    assert not counts
    assert type(model.model.norm) is type(copy.deepcopy(model).model.norm)


def test_a_decorated_attention_is_fused_and_its_family_is_not():
    model, rotaries = architectures.build("gemma3_text", num_hidden_layers=1, layer_types=None), []
    attention, file = model.model.layers[0].self_attn, sys.modules[type(model).__module__]
    own = type(attention).forward
    decorated = functools.wraps(own)(lambda *args, **options: own(*args, **options))
    attention.__class__ = type("Decorated", (type(attention),), {"forward": decorated})
    attention.register_forward_pre_hook(lambda *_: rotaries.append(file.apply_rotary_pos_emb))
    assert not left_unfused(model)
    assert set(rotaries) == {file.apply_rotary_pos_emb}


def test_padded_rows_are_fused_too():
    model = models.build(attention_dropout=1e-12).train()  # which rules the tree out
    with pytest.warns(UserWarning, match="padded rows"):
        assert not left_unfused(model)


def test_the_torch_backend_leaves_the_layers_alone():
    assert left_unfused(models.build(), ph.Compute(backend="torch")) == {"norm", "rotary"}


def test_the_model_is_left_as_it_was_even_after_an_error():
    def failing(loss):
        raise KeyError("from the user's backward")

    model, rotary = models.build(), modeling_llama.apply_rotary_pos_emb
    with pytest.raises(KeyError):
        ph.forward_backward(
            model, ph.Rollouts(**alone.FIXTURE), ph.objectives.dapo(), compute=TRITON,
            backward=failing,
        )  # fmt: skip
    assert modeling_llama.apply_rotary_pos_emb is rotary
    assert not any("forward" in vars(layer) for layer in model.modules())


def _detached(layer, x):
    """The usual values, with another gradient. No probe of the values could tell."""
    return layer.weight * x * torch.rsqrt(x.detach().square().mean(-1, True) + 1e-6)


class DetachedRMSNorm(modeling_llama.LlamaRMSNorm):
    forward = _detached


@cases(
    "change",
    {
        "a subclass": lambda norm, _: setattr(norm, "__class__", DetachedRMSNorm),
        "the layer": lambda norm, _: setattr(norm, "forward", functools.partial(_detached, norm)),
        "the class": lambda norm, patch: patch.setattr(type(norm), "forward", _detached),
    },
)
def test_a_users_own_norm_is_not_replaced(change, monkeypatch):
    model = models.build()
    change(model.model.norm, monkeypatch)
    assert left_unfused(model) == {"norm"}


@pytest.mark.parametrize("wraps", [False, True])
def test_a_users_own_rotary_is_not_replaced(wraps, monkeypatch):
    def mine(query, key, *angles, own=modeling_llama.apply_rotary_pos_emb):
        return own(query, key.detach(), *angles)

    if wraps:
        functools.update_wrapper(mine, modeling_llama.apply_rotary_pos_emb)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", mine)
    assert left_unfused(models.build()) == {"rotary"}


def test_a_model_that_takes_kernels_from_the_hub_keeps_its_rotary():
    model = models.build()
    model._use_kernels = True  # its public setter would download them
    assert left_unfused(model) == {"rotary"}


def test_selective_checkpointing_never_sees_a_probe():
    formulas.norm_rule.cache_clear()
    formulas.rotary_dtype.cache_clear()
    model, saved = models.build("qwen3").train(), [torch.ops.aten.mul.Tensor]
    contexts = functools.partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, saved)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert not left_unfused(model)


def test_angles_that_are_learnt_get_their_gradient():
    model = models.build()
    model.gain = torch.nn.Parameter(torch.ones(16, device=models.DEVICE))
    model.model.rotary_emb.register_forward_hook(
        lambda module, args, angles: tuple(x * model.gain for x in angles)
    )
    left_unfused(model)


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", slow("olmo2")])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_in_16_bits_every_layer_gets_the_dtype_that_it_is_used_to(name, weights):
    model = architectures.build(name, num_hidden_layers=1, layer_types=None).to(weights)
    rollouts, seen = ph.Rollouts(**alone.FIXTURE), collections.defaultdict(set)
    exact = torch.cat(alone.logps(copy.deepcopy(model).float(), alone.FIXTURE)).detach()
    norms = [layer for layer in model.modules() if "RMSNorm" in type(layer).__name__]
    for layer in norms:
        layer.register_forward_hook(lambda layer, args, out: seen[layer].add(out.dtype))
    with torch.autocast(models.DEVICE.type, torch.bfloat16, enabled=weights == torch.float32):
        theirs = torch.cat(alone.logps(model, alone.FIXTURE)).detach()
        ours = torch.cat([x.logp for x in ph.score(model, rollouts, compute=TRITON)]).cpu()
    assert [len(seen[layer]) for layer in norms] == [1] * len(norms)
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()


@pytest.mark.compile
@pytest.mark.slow
def test_a_compiled_layer_is_not_compiled_again_in_every_pass():
    model, graphs = models.build("qwen3"), []
    torch.compiler.reset()
    model.model.layers[0].compile(backend=lambda g, _: graphs.append(g) or g, dynamic=True)
    truth = alone.update(model, alone.FIXTURE)
    architectures.check(model, truth, alone.FIXTURE, compute=TRITON)
    first = len(graphs)
    architectures.check(model, truth, alone.FIXTURE, compute=TRITON)
    assert len(graphs) == first > 0
