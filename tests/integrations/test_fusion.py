"""A pass runs a layer's elementwise work as a few kernels, with the same result."""

import collections
import contextlib
import copy
import dataclasses
import functools
import sys
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import policyhead as ph
from tests.support import alone, architectures, models
from tests.support.marks import cases, slow

pytest.importorskip("transformers")
pytest.importorskip("triton")

from transformers.models.llama import modeling_llama

from policyhead._backends import triton_layers
from policyhead._hf import formulas

TRITON = ph.Compute(backend="triton")
pytestmark = pytest.mark.filterwarnings("error:policyhead.*fused")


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


def launches(model, **options):
    """Of each layer kernel in one update of one pass, which must be right."""
    truth, counts = alone.update(model, alone.FIXTURE), collections.Counter()
    architectures.check(model, truth, alone.FIXTURE, compute=TRITON, **options)

    def counted(kernel, grid, own=triton_layers.launch):
        counts[kernel.fn.__name__.removesuffix("_kernel")] += 1
        return own(kernel, grid)

    with mock.patch.object(triton_layers, "launch", counted):
        architectures.check(model, truth, alone.FIXTURE, compute=TRITON, **options)
    return {name: count for name, count in counts.items() if "grad" not in name}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # Queries and keys are normed in the rotary's kernel. The last norm is the model's own.
        ("qwen3", {"norm": 3, "rotary": 1, "gate": 1}),
        slow("gemma3_text", {"norm": 5, "rotary": 1, "gate": 1}),
        slow("phi3", {"norm": 3, "rotary": 1, "gate": 1}),
        slow("qwen3_moe", {"norm": 3, "rotary": 1, "gate": 1}),
        # Its layer gives the residual stream to attention, and its norms span all the heads.
        ("olmo2", {"norm": 5, "rotary": 1, "gate": 1}),
    ],
)
def test_the_kernels_of_a_layer(name, expected):
    assert launches(architectures.build(name, num_hidden_layers=1, layer_types=None)) == expected


def test_no_addition_and_no_sum_of_gradients_is_left_but_the_layers_last():
    model, adds = models.build("qwen3", num_hidden_layers=2), []

    class Adding(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("add.Tensor", "add_.Tensor") and args[0].shape == (1, 11, 32):
                adds.append(func)
            return func(*args, **kwargs or {})

    for _ in range(2):
        adds.clear()
        with Adding():
            ph.forward_backward(
                model, ph.Rollouts(**alone.FIXTURE), ph.objectives.dapo(), compute=TRITON
            )
    assert len(adds) == 2


@pytest.mark.parametrize(
    "part", ["input_layernorm", "self_attn.q_norm", "mlp.up_proj", "mlp.act_fn"]
)
def test_a_hooked_part_is_called_with_tensors(part):
    model = models.build("qwen3")
    model.model.layers[0].get_submodule(part).register_forward_hook(
        lambda _, x, y: 2 * y + x[0].sum(-1, True)
    )
    architectures.check(model, alone.update(model, alone.FIXTURE), alone.FIXTURE, compute=TRITON)


def _two_adapters(model):
    model = models.with_lora(model)
    model.add_adapter("other", dataclasses.replace(model.peft_config["default"], r=3, lora_alpha=1))
    model.base_model.set_adapter(["default", "other"])
    return model


def _padded_for_swapping(model):
    from peft.utils.hotswap import prepare_model_for_compiled_hotswap

    prepare_model_for_compiled_hotswap(model := models.with_lora(model), target_rank=4)
    return model


def _some_frozen(model):
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight.requires_grad_(False), attention.q_proj.bias.requires_grad_(False)
    return model


@cases(
    "prepare",
    {
        "lora": lambda x: models.with_lora(x, target_modules="all-linear", bias="all"),
        "two adapters on some siblings": _two_adapters,
        "dora, which reads its base layer": lambda x: models.with_lora(x, use_dora=True),
        "factors that are wider than their rank": _padded_for_swapping,
        "some weights frozen": _some_frozen,
    },
)
def test_linear_layers_keep_their_gradients(prepare):
    pytest.importorskip("peft")
    model = models.build("qwen3", attention_bias=True)
    torch.nn.init.normal_(model.model.layers[0].self_attn.v_proj.bias)
    model = prepare(model)
    architectures.check(model, alone.update(model, alone.FIXTURE), alone.FIXTURE, compute=TRITON)


def test_lora_with_dropout_gives_pefts_gradient_under_the_same_masks():
    pytest.importorskip("peft")
    model = models.with_lora(models.build("qwen3"), target_modules="all-linear", lora_dropout=0.3)
    data, found = {name: x[:1] for name, x in alone.FIXTURE.items()}, []
    for compute in ph.Compute(backend="torch"), TRITON:
        torch.manual_seed(0)
        ph.forward_backward(
            model.train(), ph.Rollouts(**data), ph.objectives.dapo(), compute=compute
        )
        found.append(alone.taken(model))
    models.assert_same(*found)


def test_qlora_keeps_its_gradient_and_never_calls_its_layers():
    bnb = pytest.importorskip("bitsandbytes")
    pytest.importorskip("peft")
    model = models.build(hidden_size=64, intermediate_size=128, head_dim=32, device="cpu")
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            sizes = layer.in_features, layer.out_features
            small = bnb.nn.Linear4bit(*sizes, False, torch.float32, quant_type="nf4")
            small.load_state_dict(layer.state_dict())
            model.model.set_submodule(name, small.to(models.DEVICE))
    model.to(models.DEVICE).is_loaded_in_4bit = True
    model = models.with_lora(model, target_modules="all-linear").train()
    truth = alone.update(model, alone.FIXTURE)
    architectures.check(model, truth, alone.FIXTURE, compute=TRITON)
    with mock.patch.object(bnb, "matmul_4bit", side_effect=AssertionError):
        architectures.check(model, truth, alone.FIXTURE, compute=TRITON)


def test_lora_in_16_bits_makes_no_fp32_activation_and_keeps_no_weight():
    pytest.importorskip("peft")
    model = models.with_lora(models.build("qwen3").bfloat16(), target_modules="all-linear")
    weights, saved = {x.data_ptr() for x in model.parameters()}, []

    def step():
        ph.forward_backward(
            model, ph.Rollouts(**alone.FIXTURE), ph.objectives.dapo(), compute=TRITON
        )

    step()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        step()
    made = [
        x for x in saved if x.data_ptr() not in weights and x.shape[-1:] in [(32,), (48,), (96,)]
    ]
    activations = [x for x in made if 11 in x.shape]
    assert {x.dtype for x in activations} == {torch.bfloat16}
    assert not [x for x in made if x.shape in [(32, 32), (48, 32), (32, 48), (96, 32)]]


def test_where_a_kernel_cannot_run_the_models_own_layers_do(monkeypatch):
    monkeypatch.setattr(triton_layers, "launch", mock.Mock(side_effect=RuntimeError("no compiler")))
    with pytest.warns(UserWarning, match="its own layers.*no compiler") as caught:
        assert left_unfused(models.build()) == {"norm", "rotary"}
    assert sum("no compiler" in str(x.message) for x in caught) == 1
