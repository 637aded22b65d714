"""Faster forwards for the layers of a twin. With one token a row, each launch counts.

Each is given to a layer only if that is of a kind that we know, and the sampler's trial then
compares the whole twin with its model.
"""

import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from policyhead._hf import adapters, fusion, wrappers
from policyhead._hf.layout import Layout
from policyhead._hf.overrides import own_class
from policyhead._runtime import graphs
from policyhead._runtime.torch_modes import autocast_dtype

# Layers of one parent that are given the same input.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)


def _is_linear(layer: Any) -> bool:
    """Whether it is a plain linear layer, bare or under plain LoRA."""
    base = adapters.base_of(layer)
    if base is not layer and not adapters.is_plain_lora(layer):
        return False
    is_plain = own_class(base).forward is nn.Linear.forward and "forward" not in vars(base)
    weight: Any = base._parameters.get("weight") if is_plain else None
    return type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point()


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(states, weight.to(states.dtype).T, out=out)
    else:
        torch.addmm(bias, states, weight.to(states.dtype).T, out=out)


class _Projections:
    """Linear layers on one input. Their adapters take two matmuls in all, and are not merged.

    The layers themselves take one matmul if their weights must be copied to 16 bits anyway.
    """

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype, copies: bool) -> None:
        self._layers, self._dtype = layers, dtype
        # This comes before any copy, since it unmerges an adapter that has been disabled.
        factors = list(map(adapters.lora_factors, layers))
        bases = list(map(adapters.base_of, layers))
        self._widths = [len(base.weight) for base in bases]
        self._weights = [base.weight for base in bases]
        if copies and self._weights[0].dtype != dtype:
            joined = self._weights[0].new_empty(
                sum(self._widths), self._weights[0].shape[1], dtype=dtype
            )
            torch._foreach_copy_(list(joined.split(self._widths)), self._weights)
            self._weights = [joined]
        self._bias = None
        if any(base.bias is not None for base in bases):
            biases = (
                x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in bases
            )
            self._bias = torch.cat(list(biases)).to(dtype)
        self._adapter = None
        if downs := [down for down, _ in factors if len(down)]:
            up = torch.block_diag(*(up for _, up in factors))
            self._adapter = torch.cat(downs).to(dtype), up.to(dtype)
        self._input: Tensor | None = None
        self._left: dict[int, Tensor] = {}

    def forward(self, number: int, states: Tensor) -> Tensor:
        """That layer's result. The first to be called computes them all."""
        layer = self._layers[number]
        if autocast_dtype(adapters.base_of(layer).weight.dtype, states.device) != self._dtype:
            return own_class(layer).forward(layer, states)  # as a router that turns autocast off
        if states is not self._input or number not in self._left:
            self._input, self._left = states, dict(enumerate(self._project(states)))
        result = self._left.pop(number)
        self._input = states if self._left else None
        return result

    def _project(self, states: Tensor) -> Sequence[Tensor]:
        x = states.flatten(0, -2).to(self._dtype)
        out = x.new_empty(len(x), sum(self._widths))
        widths = list(map(len, self._weights))
        biases = [None] * len(widths) if self._bias is None else self._bias.split(widths)
        products = list(zip(self._weights, biases, out.split(widths, 1), strict=True))
        if self._adapter is not None:
            down, up = self._adapter
            products.append((down, None, low := x.new_empty(len(x), len(down))))
        jobs = [functools.partial(_linear, x, *product) for product in products]
        # Weights that are rounded in every step take turns, so that one copy exists at a time.
        graphs.side_by_side(jobs, x.is_cuda and self._weights[0].dtype == self._dtype)
        if self._adapter is not None:
            out.addmm_(low, up.T)
        return out.unflatten(0, states.shape[:-1]).split(self._widths, -1)


def _norm(layer: Any, hidden_size: int, states: Tensor, *args: Any, **options: Any) -> Tensor:
    from policyhead._backends import triton_sampling

    rule = None if args or options else fusion.norm_rule(layer, states)
    if rule is None or states.dtype == torch.float64:
        return own_class(layer).forward(layer, states, *args, **options)
    offset, dtype = rule
    width = states.shape[-1]
    if width == hidden_size:  # a matmul comes next, and would round it
        dtype = autocast_dtype(dtype, states.device)
    # Heads may come before tokens or after them. The kernel wants tokens first.
    is_swapped = states.dim() == 4 and states.stride(1) < states.stride(2)
    x = states.transpose(1, 2) if is_swapped else states
    vectors = x.shape[-2] if x.dim() == 4 and x.shape[-2] * width <= 1 << 14 else 1
    flat = x.reshape(-1, vectors, width)
    out = triton_sampling.rms_norm(flat, layer.weight, offset, fusion.epsilon(layer), dtype)
    return out.view(x.shape).transpose(1, 2) if is_swapped else out.view(x.shape)


def _is_silu_mlp(module: Any) -> bool:
    """Whether its forward is `down(silu(gate(x)) * up(x))`, with no clamp."""
    kind, names = own_class(module), {"gate_proj", "up_proj", "down_proj"}
    if not names <= module._modules.keys() <= names | {"act_fn"} or "forward" in vars(module):
        return False
    x = torch.tensor([[[-300.0, -2.0, -0.1, 0.3, 3.0, 500.0]]], device="cpu")
    stand_in = object.__new__(kind)
    vars(stand_in).update(
        vars(module), gate_proj=torch.neg, up_proj=torch.abs, down_proj=torch.asinh
    )
    try:
        return torch.allclose(kind.forward(stand_in, x), (F.silu(-x) * x.abs()).asinh())
    except (TypeError, RuntimeError, AttributeError):  # it reads more than we know of
        return False


def _silu_mlp(module: Any, states: Tensor) -> Tensor:
    from policyhead._backends import triton_sampling

    gate, up = module.gate_proj(states), module.up_proj(states)
    gated = triton_sampling.silu_gate(gate.flatten(0, -2), up.flatten(0, -2))
    return module.down_proj(gated.view(gate.shape))


def _is_experts(module: Any) -> bool:
    """Whether it follows transformers' interface for experts, with nothing that we do not apply."""
    own = vars(module)
    is_usual = (
        "is_transposed" in own and not own.get("has_post_expert_norm") and "forward" not in own
    )
    weight: Any = module._parameters.get("down_proj") if is_usual else None
    return type(weight) in (Tensor, nn.Parameter) and weight.dtype.itemsize in (2, 4)


def _experts(
    module: Any, weights: list[Tensor], states: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    from policyhead._backends import triton_sampling

    first = "gate_up_proj" if module.has_gate else "up_proj"
    biases = [
        getattr(module, f"{x}_bias") if module.has_bias else None for x in (first, "down_proj")
    ]
    routes = triton_sampling.Routes(chosen, len(weights[0]))
    dtype = autocast_dtype(weights[0].dtype, states.device)
    inner = routes.linear(states.to(dtype), weights[0], biases[0])
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    each = routes.linear(inner.to(dtype), weights[1], biases[1]).unflatten(0, chosen.shape)
    return (each * shares[..., None]).sum(1, dtype=states.dtype)


def fuse(modules: list[Any], layout: Layout, backend: str, copies: bool) -> None:
    """Give these modules of a twin their faster forwards. Parents come before their children."""
    # PEFT's other layers read and change their base layer's weights, so those stay as they are.
    done = {
        id(part)
        for module in modules
        if "base_layer" in module._modules and not _is_linear(module)
        for part in wrappers.modules(module)
    }
    hidden_size = modules[0].config.get_text_config().hidden_size
    rotating = fusion.with_rotary(modules, backend) if backend == "triton" else {}
    for module in modules:
        if id(module) in done:
            continue
        children = module._modules
        groups = [
            [children[x] for x in names] for names in _SIBLINGS if all(map(children.get, names))
        ]
        for layers in [[module], *groups]:
            if all(map(_is_linear, layers)) and len({x.weight.shape[1] for x in layers}) == 1:
                dtype = layout.autocast or adapters.base_of(layers[0]).weight.dtype
                projections = _Projections(layers, dtype, copies)
                done.update(id(part) for layer in layers for part in wrappers.modules(layer))
                for number, layer in enumerate(layers):
                    layer.forward = functools.partial(projections.forward, number)
        if backend != "triton" or "forward" in vars(module):
            continue
        if (forward := rotating.get(own_class(module))) is not None:
            module.forward = types.MethodType(forward, module)
        elif fusion.is_simple_norm(module):
            module.forward = functools.partial(_norm, module, hidden_size)
        elif _is_silu_mlp(module):
            module.forward = functools.partial(_silu_mlp, module)
        elif _is_experts(module):
            weights = [module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj]
            weights = [x.to(layout.autocast) if copies and layout.autocast else x for x in weights]
            weights = [x.mT if module.is_transposed else x for x in weights]
            module.forward = functools.partial(_experts, module, weights)
