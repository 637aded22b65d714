"""The faster forwards themselves. Each takes the module's own forward, and runs that if it must.

Some work is fused across modules, though their parent's own forward still does the wiring. It is
handed an object that stands for a tensor not yet computed, and that allows only the uses that we
can fuse. Any other use raises, so `fusion_trial.py` finds the classes for which this will not do.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._backends import interface as backends
from policyhead._hf import formulas
from policyhead._hf.overrides import own_class
from policyhead._hf.projections import PLAIN_TENSORS, Projections
from policyhead._runtime.torch_modes import autocast_dtype

Function = Callable[..., Any]
_ROTARY = "apply_rotary_pos_emb"


class Residual:
    """A decoder layer's residual stream. The next norm's kernel adds the branch to it."""

    __slots__ = ("branch", "states")

    def __init__(self, states: Tensor, branch: Tensor | None = None) -> None:
        self.states, self.branch = states, branch

    def __add__(self, branch: Tensor) -> "Residual":
        if type(branch) is not Tensor or branch.shape != self.states.shape:
            raise TypeError("only a tensor of its own shape can be added to the residual stream")
        return Residual(self.value(), branch)

    __radd__ = __add__

    def value(self) -> Tensor:
        if self.branch is not None:
            self.states, self.branch = self.states + self.branch, None
        return self.states


class _Norm(NamedTuple):
    """A simple norm's formula, for states of one dtype."""

    weight: Tensor
    gain: Any
    dtype: torch.dtype


class _Unnormed:
    """Queries or keys whose norm is left to the kernel of the rotary embedding."""

    __slots__ = ("norm", "states")

    def __init__(self, states: Tensor, norm: _Norm) -> None:
        self.states, self.norm = states, norm

    def transpose(self, first: int, second: int) -> "_Unnormed":
        if {first, second} != {1, 2}:
            raise TypeError("only heads and tokens can change places before their norm")
        return _Unnormed(self.states.transpose(1, 2), self.norm)


def _kernels() -> Any:
    from policyhead._backends import triton_layers

    return triton_layers


def _runs(x: Any) -> bool:
    """Whether the kernels take it. A `device_map` may have put this layer on the host."""
    return type(x) is Tensor and x.numel() > 0 and backends.runs_triton("triton", x.device, x.dtype)


def call_own(own: Function, /, *args: Any, **options: Any) -> Any:
    return own(*args, **options)


def instead(forward: Function, module: Any, own: Function, /, *args: Any, **options: Any) -> Any:
    return forward(module, *args, **options)


def linear(group: Projections, number: int, own: Function, /, *args: Any, **options: Any) -> Any:
    found = None if options or len(args) != 1 else group.one(number, *args)
    return own(*args, **options) if found is None else found


def mlp(
    module: Any, first: Function, activation: Any, own: Function, /, *args: Any, **options: Any
) -> Any:
    """`first` gives the gate and up side by side, or None."""
    if options or len(args) != 1 or not _runs(*args) or not _runs(joint := first(*args)):
        return own(*args, **options)
    gated = _kernels().gate(joint, activation)
    del joint
    return module.down_proj(gated)


def gate(activation: formulas.Activation, own: Function, joint: Tensor) -> Tensor:
    return _kernels().gate(joint, activation) if _runs(joint) else own(joint)


def _norm_of(layer: Any, states: Any, dtype: torch.dtype | None = None) -> _Norm | None:
    kind, weight = own_class(layer), layer.weight
    if not (_runs(states) and type(weight) in PLAIN_TENSORS):
        return None
    if weight.shape != states.shape[-1:] or not weight.is_contiguous():
        return None
    rule = formulas.norm_rule(kind, kind.forward, dtype or states.dtype, weight.dtype)
    return rule and _Norm(weight, _kernels().Gain(rule[0], formulas.epsilon(layer)), rule[1])


def norm(layer: Any, narrows: bool, own: Function, /, *args: Any, **options: Any) -> Any:
    """`narrows` says that only matmuls read the result, and would round it."""
    if options or len(args) != 1:
        return own(*args, **options)
    if type(stream := args[0]) is not Residual:
        rule = _norm_of(layer, stream)
        return own(stream) if rule is None else _kernels().rms_norm(stream, None, *rule)[0]
    states, branch = stream.states, stream.branch
    dtype = None if branch is None else torch.promote_types(states.dtype, branch.dtype)
    if (rule := _norm_of(layer, states, dtype)) is None:
        return own(stream.value())
    dtype = autocast_dtype(rule.dtype, states.device) if narrows else rule.dtype
    out, stream.states = _kernels().rms_norm(states, branch, rule.weight, rule.gain, dtype)
    stream.branch = None
    return out


def on_a_stream(forward: Function, own: Function, /, *args: Any, **options: Any) -> Any:
    """A decoder layer's `forward`, with a `Residual` in the place of its hidden states."""
    if not (args and _runs(args[0])):
        return forward(own, *args, **options)
    result = forward(own, Residual(args[0]), *args[1:], **options)
    return (result[0].value(), *result[1:]) if type(result) is tuple else result.value()


def head_norm(layer: Any, own: Function, states: Any) -> Any:
    """A norm of queries or keys, which the rotary embedding will apply."""
    rule = _norm_of(layer, states) if states.dim() == 4 else None
    return norm(layer, False, own, states) if rule is None else _Unnormed(states, rule)


def _normed(x: Any) -> Any:
    return _kernels().rms_norm(x.states, None, *x.norm)[0] if type(x) is _Unnormed else x


def _suits_rotary(query: Any, key: Any, cos: Any, sin: Any) -> bool:
    if not all(map(_runs, (query, key, cos, sin))):
        return False
    if not (query.dim() == key.dim() == 4 and cos.dim() == 3 and query.dtype == key.dtype):
        return False
    rows, _, tokens, width = query.shape
    return (
        key.shape == (rows, key.shape[1], tokens, width)
        and cos.shape[:2] in ((1, tokens), (rows, tokens))
        and (cos.shape, cos.dtype) == (sin.shape, sin.dtype)
        and not (cos.requires_grad or sin.requires_grad)
    )


def _rotary(own: Function, /, *args: Any, **options: Any) -> Any:
    if options or len(args) != 4:
        return own(*map(_normed, args), **options)
    query, key, cos, sin = args
    norms, dtype = None, None
    if type(query) is type(key) is _Unnormed and query.norm[1:] == key.norm[1:]:
        norms, dtype = (query.norm.weight, key.norm.weight, key.norm.gain), key.norm.dtype
        query, key = query.states, key.states
    else:
        args = query, key, cos, sin = tuple(map(_normed, args))
    if _suits_rotary(query, key, cos, sin):
        sizes = query.shape[3], cos.shape[2]
        if result := formulas.rotary_dtype(own, dtype or query.dtype, cos.dtype, *sizes):
            result = autocast_dtype(result, cos.device)  # as attention would round it
            return _kernels().rotate(query, key, (cos, sin), result, norms)
    return own(*map(_normed, args))


def with_rotary(function: Any) -> Function | None:
    """A copy of a forward in which the rotary's name means ours, or None if it calls none.

    The module that defines the forward keeps its own, so no other model of the family changes.
    """
    if not isinstance(function, types.FunctionType):
        return None
    names, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:  # a decorator
        if (changed := with_rotary(inner)) is None:
            return None
        cells = tuple(
            types.CellType(changed) if x.cell_contents is inner else x for x in cells or ()
        )
    elif _ROTARY in function.__code__.co_names and formulas.is_transformers(names.get(_ROTARY)):
        names = names | {_ROTARY: functools.partial(_rotary, names[_ROTARY])}
    else:
        return None
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
