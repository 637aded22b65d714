"""Tells which of our kernels' formulas a layer computes.

A layer has one only if transformers wrote it, and it gives that formula's result on a small probe.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from policyhead._hf.overrides import own_class
from policyhead._runtime.torch_modes import without_autocast

Function = Callable[..., Any]
Activation = tuple[float, float]  # (a, b) in `x * sigmoid(a * x + b * x**3)`
_CPU = torch.device("cpu")
_GELU = 2 * math.sqrt(2 / math.pi)
_ACTIVATIONS = (1.0, 0.0), (_GELU, _GELU * 0.044715)  # SiLU, and the tanh form of GELU


def is_transformers(code: object) -> bool:
    """`functools.wraps` gives a user's wrapper the module of what it wraps."""
    is_wrapper = hasattr(code, "__wrapped__")
    return getattr(code, "__module__", "").startswith("transformers.") and not is_wrapper


def _numbers(*shape: int, seed: int) -> Tensor:
    """For a probe. A generator of their own leaves the caller's random state alone."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), device=_CPU) + 0.5


def _probe(function: Function) -> Function:
    """Runs once for each kind of call. It gives None for a layer that reads more than we know of.

    It hides from dispatch modes, or selective checkpointing would replay it as part of the layer.
    """

    @functools.cache
    def once(*args: Any) -> Any:
        with _disable_current_modes(), torch.no_grad(), without_autocast(_CPU):
            try:
                return function(*args)
            except Exception:
                return None

    return once


def _agree(theirs: Tensor, ours: Tensor) -> bool:
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-5, atol=1e-6)


def _stand_in(kind: Any, **attributes: Any) -> Any:
    layer = object.__new__(kind)
    nn.Module.__init__(layer)
    vars(layer).update(attributes)
    return layer


def is_simple_norm(layer: nn.Module) -> bool:
    """One that holds only a weight and an epsilon, and whose forward nobody has replaced."""
    kind, own = own_class(layer), vars(layer)
    return (
        kind.__name__.endswith("RMSNorm")
        and is_transformers(kind.forward)
        and "forward" not in own
        and ("eps" in own) != ("variance_epsilon" in own)
        and list(layer._parameters) == ["weight"]
        and not (layer._buffers or layer._modules)
    )


def epsilon(norm: Any) -> float:
    return norm.eps if "eps" in vars(norm) else norm.variance_epsilon


@_probe
def norm_rule(
    kind: Any, forward: Function, dtype: torch.dtype, weight_dtype: torch.dtype
) -> tuple[int, torch.dtype] | None:
    """What a class of simple norm adds to its weight (Gemma adds 1), and its result's dtype."""
    # In the first row the epsilon matters, and in the last any clamp would.
    states = _numbers(3, 24, seed=0) * torch.tensor([[0.01], [-1.0], [1e5]], device=_CPU)
    weight, eps = _numbers(24, seed=1), 1e-4

    def own(states: Tensor, weight: Tensor) -> Tensor:
        return forward(_stand_in(kind, weight=weight, eps=eps, variance_epsilon=eps), states)

    for offset in 0, 1:
        if _agree(own(states, weight), torch.rms_norm(states, (24,), weight + offset, eps)):
            return offset, own(states.to(dtype), weight.to(weight_dtype)).dtype
    return None


@_probe
def rotary_dtype(
    own: Function, dtype: torch.dtype, angle_dtype: torch.dtype, width: int, rotated: int
) -> torch.dtype | None:
    """That of this function's results, if it rotates halves of the first features as ours does."""
    query, key = _numbers(2, 3, 5, width, seed=0), _numbers(2, 1, 5, width, seed=1)
    cos, sin = _numbers(2, 2, 5, rotated, seed=2)

    def expected(x: Tensor) -> Tensor:
        first, second, rest = x.split([rotated // 2, rotated // 2, width - rotated], -1)
        turned = x[..., :rotated] * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        return torch.cat([turned, rest], -1)

    new_query, new_key = own(query, key, cos, sin)
    if not (_agree(new_query, expected(query)) and _agree(new_key, expected(key))):
        return None
    new_query, new_key = own(
        query.to(dtype), key.to(dtype), *(x.to(angle_dtype) for x in (cos, sin))
    )
    return new_query.dtype if new_query.dtype == new_key.dtype else None


@_probe
def _activation(
    kind: Any, function: Function, attributes: tuple[tuple[str, Any], ...], is_mlp: bool
) -> Activation | None:
    from transformers.activations import ACT2FN

    gate = torch.tensor([[[-3e4, -300.0, -2.0, -0.1, 0.3, 3.0, 500.0, 4e4]]], device=_CPU)
    joint = torch.cat([gate, up := gate.flip(-1)], -1)
    own = {name: ACT2FN[x] if name in ACTIVATION_NAMES else x for name, x in attributes}
    parts = {"gate_proj": lambda _: gate, "up_proj": lambda _: up, "gate_up_proj": lambda _: joint}
    found = function(_stand_in(kind, **own | parts, down_proj=torch.neg), joint.clone())
    for a, b in _ACTIVATIONS:
        expected = gate * (a * gate + b * gate**3).sigmoid() * up
        if torch.allclose(found, -expected if is_mlp else expected, rtol=1e-5, atol=1e-4):
            return a, b
    return None


ACTIVATION_NAMES = ("act_fn", "activation_fn")
# transformers' names for the activations that a kernel may have, by their classes' names.
_ACTIVATION_CLASSES = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_pytorch_tanh"),
}


def gate_activation(module: Any, method: str) -> Activation | None:
    """The activation, if an MLP's `forward` or some experts' `_apply_gate` is a plain gate.

    An MLP must be `down(activation(gate(x)) * up(x))`, with no clamp, scale or dropout.
    """
    kind, own = own_class(module), vars(module)
    function = getattr(kind, method)
    if method in own or not is_transformers(function):
        return None
    numbers = [item for item in own.items() if type(item[1]) in (int, float, bool, type(None))]
    attributes = [item for item in numbers if item[0] not in ("layer_idx", "training")]
    for name in module._modules.keys() & ACTIVATION_NAMES:
        act = own_class(module._modules[name])
        if not (is_transformers(act.forward) or act is nn.SiLU):
            return None
        attributes.append((name, _ACTIVATION_CLASSES.get(act.__name__)))
    return _activation(kind, function, tuple(attributes), method == "forward")
