"""In our calls, runs a model's RMS norms and rotary embedding as one kernel each.

transformers spells them as eight to fourteen elementwise operations, in fp32 under TRL's defaults,
and on a GPU those take as long as the model's matmuls. A layer is replaced only if transformers
wrote it and it gives our result on a small probe. Any other, such as Liger's, runs as it is.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from policyhead._backends import interface as backends
from policyhead._hf import overrides
from policyhead._hf.overrides import Overrides, own_class
from policyhead._runtime.torch_modes import without_autocast

_CPU = torch.device("cpu")
_PLAIN_TENSORS = (Tensor, nn.Parameter)  # a DTensor, for one, must keep to its own operators
_ROTARY = "apply_rotary_pos_emb"
_FUSED = overrides.method("forward")  # inside torch.compile, the compiler does the fusing
Function = Callable[..., Any]


def _is_transformers(code: object) -> bool:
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


@_probe
def _norm_rule(
    kind: Any, forward: Function, dtype: torch.dtype, weight_dtype: torch.dtype
) -> tuple[int, torch.dtype] | None:
    """What this class adds to its weight (Gemma adds 1), and the dtype of its result."""
    # In the first row the epsilon matters, and in the last any clamp would.
    states = _numbers(3, 24, seed=0) * torch.tensor([[0.01], [-1.0], [1e5]], device=_CPU)
    weight, eps = _numbers(24, seed=1), 1e-4

    def own(states: Tensor, weight: Tensor) -> Tensor:
        stand_in = object.__new__(kind)
        nn.Module.__init__(stand_in)
        vars(stand_in).update(weight=weight, eps=eps, variance_epsilon=eps)
        return forward(stand_in, states)

    for offset in 0, 1:
        if _agree(own(states, weight), torch.rms_norm(states, (24,), weight + offset, eps)):
            return offset, own(states.to(dtype), weight.to(weight_dtype)).dtype
    return None


def norm_rule(layer: Any, states: Tensor) -> tuple[int, torch.dtype] | None:
    """What a simple norm adds to its weight, and its result's dtype; None if we cannot tell."""
    kind, weight = own_class(layer), layer.weight
    is_plain = type(states) is Tensor and type(weight) in _PLAIN_TENSORS
    if not (is_plain and weight.shape == states.shape[-1:]):
        return None
    return _norm_rule(kind, kind.forward, states.dtype, weight.dtype)


def epsilon(layer: Any) -> float:
    return layer.eps if "eps" in vars(layer) else layer.variance_epsilon


def _norm(layer: Any, own: Function, *args: Any, **options: Any) -> Tensor:
    if options or len(args) != 1 or (rule := norm_rule(layer, args[0])) is None:
        return own(*args, **options)
    (states,), weight = args, layer.weight
    offset, result = rule
    # torch's kernel wants one dtype, and sums in fp32 whichever it is.
    weight = weight.float() + offset if offset else weight
    dtype = torch.promote_types(states.dtype, weight.dtype)
    states, weight = states.to(dtype), weight.to(dtype)
    # Autocast would widen 16-bit operands, and turning it off costs the host more than the call.
    with without_autocast(states.device) if dtype.itemsize == 2 else contextlib.nullcontext():
        return torch.rms_norm(states, weight.shape, weight, epsilon(layer)).to(result)


def is_simple_norm(layer: nn.Module) -> bool:
    """One that holds only a weight and an epsilon, and whose forward nobody has replaced."""
    kind, own = own_class(layer), vars(layer)
    return (
        kind.__name__.endswith("RMSNorm")
        and _is_transformers(kind.forward)
        and "forward" not in own
        and ("eps" in own) != ("variance_epsilon" in own)
        and list(layer._parameters) == ["weight"]
        and not (layer._buffers or layer._modules)
    )


@_probe
def _rotary_dtype(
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


def _suits_rotary_kernel(backend: str, *operands: Any) -> bool:
    if len(operands) != 4 or any(type(x) is not Tensor for x in operands):
        return False
    query, key, cos, sin = operands
    if not (query.dim() == key.dim() == 4 and cos.dim() == 3 and query.dtype == key.dtype):
        return False
    rows, _, tokens, width = query.shape
    return (
        key.shape == (rows, key.shape[1], tokens, width)
        and cos.shape[:2] in ((1, tokens), (rows, tokens))
        and (cos.shape, cos.dtype) == (sin.shape, sin.dtype)
        and not (cos.requires_grad or sin.requires_grad)
        and all(backends.runs_triton(backend, x.device, x.dtype) for x in (query, cos))
    )


def _rotary(own: Function, backend: str) -> Function:
    from policyhead._kernels.rotary import Rotary

    def call(*args: Any, **options: Any) -> Any:
        if not options and _suits_rotary_kernel(backend, *args):
            query, _, cos, _ = args
            if result := _rotary_dtype(own, query.dtype, cos.dtype, query.shape[3], cos.shape[2]):
                return Rotary.apply(*args, result)
        return own(*args, **options)

    return call


def _with_rotary(function: Any, backend: str) -> Function | None:
    """A copy of a forward in which the rotary's name means ours, or None if it calls none.

    The module that defines the forward keeps its own, so no other model of the family changes.
    """
    if not isinstance(function, types.FunctionType):
        return None
    names, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:  # a decorator
        if (changed := _with_rotary(inner, backend)) is None:
            return None
        cells = tuple(
            types.CellType(changed) if x.cell_contents is inner else x for x in cells or ()
        )
    elif _ROTARY in function.__code__.co_names and _is_transformers(names.get(_ROTARY)):
        names = names | {_ROTARY: _rotary(names[_ROTARY], backend)}
    else:
        return None
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _instead(forward: Function, layer: Any, own: Function, /, *args: Any, **options: Any) -> Any:
    return forward(layer, *args, **options)


def with_rotary(modules: list[Any], backend: str) -> dict[type, Function | None]:
    """For each of their classes, a forward that calls our rotary embedding, if it calls one."""
    # A rotary from the package `kernels` hides inside transformers' function.
    if any(vars(module).get("_use_kernels") for module in modules):
        return {}
    return {kind: _with_rotary(kind.forward, backend) for kind in set(map(own_class, modules))}


def fuse(holder: Overrides, modules: list[Any], backend: str) -> None:
    """Add the fused forwards of those of these modules that have one."""
    rotating = with_rotary(modules, backend)
    for module in modules:
        if (forward := rotating.get(own_class(module))) is not None:
            holder.set(module, _FUSED, functools.partial(_instead, forward, module))
        elif is_simple_norm(module):
            holder.set(module, _FUSED, functools.partial(_norm, module))
