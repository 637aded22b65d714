"""Faster forwards for a model's parts, with and without a graph. The sampler's twin has the same.

transformers spells a layer as some sixty small operations, in fp32 under TRL's defaults, and on a
GPU those take as long as its matmuls. Each part that `formulas.py` knows gets one kernel instead,
and any other, such as Liger's, runs as it is.

Some work is fused across parts, though the parent's own forward still does the wiring. It is handed
an object that stands for a tensor not yet computed, and that allows only the uses that we can fuse.
Any other use raises, so `fusion_trial.py` finds the classes for which this will not do.
"""

import enum
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._backends import interface as backends
from policyhead._hf import foreign, formulas, wrappers
from policyhead._hf.overrides import own_class
from policyhead._hf.projections import PLAIN_TENSORS, Projections, is_linear
from policyhead._runtime.torch_modes import autocast_dtype

Function = Callable[..., Any]
_ROTARY = "apply_rotary_pos_emb"
_GATED = ("gate_proj", "up_proj")
# Other layers of one parent that are given the same input.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"))


class Reach(enum.IntEnum):
    """How far the work of a parent's children may be joined."""

    APART = 0
    PROJECTIONS = 1  # siblings share a matmul
    DEFERRED = 2  # and the parent is handed `_Residual` or `_Unnormed`


class _Residual:
    """A decoder layer's residual stream. The next norm's kernel adds the branch to it."""

    __slots__ = ("branch", "states")

    def __init__(self, states: Tensor, branch: Tensor | None = None) -> None:
        self.states, self.branch = states, branch

    def __add__(self, branch: Tensor) -> "_Residual":
        if type(branch) is not Tensor or branch.shape != self.states.shape:
            raise TypeError("only a tensor of its own shape can be added to the residual stream")
        return _Residual(self.value(), branch)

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


def _with_rotary(function: Any, replacement: Callable[[Function], Function]) -> Function | None:
    """A copy of a forward in which the rotary's name means ours, or None if it calls none.

    The module that defines the forward keeps its own, so no other model of the family changes.
    """
    if not isinstance(function, types.FunctionType):
        return None
    names, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:  # a decorator
        if (changed := _with_rotary(inner, replacement)) is None:
            return None
        cells = tuple(
            types.CellType(changed) if x.cell_contents is inner else x for x in cells or ()
        )
    elif _ROTARY in function.__code__.co_names and formulas.is_transformers(names.get(_ROTARY)):
        names = names | {_ROTARY: replacement(names[_ROTARY])}
    else:
        return None
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _kernels() -> Any:
    from policyhead._backends import triton_layers

    return triton_layers


def call_own(own: Function, /, *args: Any, **options: Any) -> Any:
    return own(*args, **options)


def _instead(forward: Function, module: Any, own: Function, /, *args: Any, **options: Any) -> Any:
    return forward(module, *args, **options)


def _linear(group: Projections, number: int, own: Function, /, *args: Any, **options: Any) -> Any:
    found = None if options or len(args) != 1 else group.one(number, *args)
    return own(*args, **options) if found is None else found


class Fusion:
    """It lasts for one call of ours, in which no weight changes.

    Args:
        backend: where this does not run Triton, only the linear layers are fused.
        reach: for the classes of parent that cannot take all of it.
        trying: lower `reach` wherever a parent's forward fails, and run that again.
        decodes: there is one token in each row, so each launch counts.

    Attributes:
        keeps_copies: round each weight to 16 bits only once, and not for every matmul.
    """

    def __init__(
        self, backend: str, reach: Mapping[type, Reach], trying: bool = False, decodes: bool = False
    ) -> None:
        self.reach, self._trying, self._decodes = dict(reach), trying, decodes
        self._backend, self._projections = backend, list[Projections]()
        self.keeps_copies, self._rotates = False, backend != "torch"
        self._rotating = functools.cache(lambda kind: _with_rotary(kind.forward, self._rotary))
        self._is_known = functools.cache(lambda kind: not foreign.is_foreign(kind.forward))

    def methods(self, modules: list[Any], layers: list[Any]) -> list[tuple[Any, str, Function]]:
        """Modules, their methods' names, and faster ones, which take the own and its arguments.

        Args:
            modules: with parents before their children, and without the head. The model itself
                must be among the first that are given.
            layers: those of them that are decoder layers, and may be handed a `_Residual`.
        """
        self._forwards, self._gates = dict[Any, Function](), dict[Any, Function]()
        # PEFT's layers read and change the weights of their parts, so those are never entered.
        found, inside = [], set[Any]()
        for module in modules:
            if module not in inside:
                found.append(module)
            if module in inside or "base_layer" in module._modules:
                inside.update(module._modules.values())
        # A rotary from the package `kernels` hides inside transformers' function.
        self._rotates &= not any(vars(x).get("_use_kernels") for x in found)
        self._linears = {x for x in found if is_linear(x, four_bits=not self._decodes)}
        for module in found:
            if module not in self._forwards and "forward" not in vars(module):
                self._add(module, module in layers)
        each = ("forward", self._forwards), ("_apply_gate", self._gates)
        return [(module, name, x) for name, methods in each for module, x in methods.items()]

    def release(self) -> None:
        """Free the copies now. These objects refer to each other, so a `del` would not."""
        for group in self._projections:
            group.release()

    def _runs(self, x: Any) -> bool:
        is_plain = type(x) is Tensor and x.numel() > 0
        return is_plain and backends.runs_triton(self._backend, x.device, x.dtype)

    def _reach(self, parent: Any) -> Reach:
        return self.reach.get(own_class(parent), Reach.DEFERRED)

    def _group(self, layers: list[Any]) -> Projections:
        self._projections.append(group := Projections(layers, self.keeps_copies, self._decodes))
        return group

    def _add(self, module: Any, is_layer: bool) -> None:
        kind, children = own_class(module), module._modules
        if module in self._linears:
            self._forwards[module] = functools.partial(_linear, self._group([module]), 0)
        elif not children or "_apply_gate" in vars(kind):
            self._add_leaf(module)
        elif not self._add_mlp(module):
            forward: Function = call_own
            if self._rotates and (rotating := self._rotating(kind)) is not None:
                forward = functools.partial(_instead, rotating, module)
            groups = self._add_siblings(module) if self._is_known(kind) else []
            defers = (
                self._is_known(kind) and forward is not call_own and self._add_head_norms(module)
            )
            if is_layer and self._is_known(kind) and self._add_stream_norms(module):
                forward, defers = functools.partial(self._layer, module, forward), True
            if self._trying and (groups or defers):
                forward = functools.partial(self._tried, module, groups, forward)
            if forward is not call_own:
                self._forwards[module] = forward

    def _add_leaf(self, module: Any) -> None:
        if self._backend == "torch":
            return
        if formulas.is_simple_norm(module):
            self._forwards[module] = functools.partial(self._norm, module, False)
        elif "_apply_gate" in vars(own_class(module)):
            activation = formulas.gate_activation(module, "_apply_gate")
            if activation is not None and all(map(wrappers.is_bare, module._modules.values())):
                self._gates[module] = functools.partial(self._gate, activation)

    def _add_siblings(self, parent: Any) -> list[Projections]:
        groups, children = [], parent._modules
        for names in (*_SIBLINGS, _GATED) if self._reach(parent) else ():
            if self._linears.issuperset(layers := list(map(children.get, names))):
                groups.append(group := self._group(layers))
                for number, layer in enumerate(layers):
                    forward = functools.partial(_linear, group, number)
                    if self._trying:
                        forward = functools.partial(self._if_joined, parent, forward)
                    self._forwards[layer] = forward
        return groups

    def _if_joined(self, parent: Any, forward: Function, /, *args: Any, **options: Any) -> Any:
        return (forward if self._reach(parent) else call_own)(*args, **options)

    def _tried(
        self, parent: Any, groups: list[Projections], forward: Function, /, *args: Any, **rest: Any
    ) -> Any:
        if any(type(x) is _Residual for x in (*args, *rest.values())):
            raise TypeError("the residual stream went to something other than a norm")
        while True:
            try:
                result = forward(*args, **rest)
                # A sibling that is never called would get a gradient of 0 in place of None.
                if any(group.has_results_left() for group in groups):
                    raise TypeError("the siblings were not all given one input")
                return result
            except torch.OutOfMemoryError:
                raise
            except Exception:
                if not self._reach(parent):
                    raise
                self.reach[own_class(parent)] = Reach(self._reach(parent) - 1)
                for group in groups:
                    group.release()

    # The gate of an MLP.

    def _add_mlp(self, module: Any) -> bool:
        children = module._modules
        if self._backend == "torch" or "down_proj" not in children:
            return False
        others = children.keys() - {"down_proj", *formulas.ACTIVATION_NAMES}
        if others == set(_GATED) and self._linears.issuperset(map(children.get, _GATED)):
            first: Function = self._group([children[x] for x in _GATED]).joint
        elif others == {"gate_up_proj"}:
            first = children["gate_up_proj"]
        else:
            return False
        acts = (children[x] for x in children.keys() & formulas.ACTIVATION_NAMES)
        activation = formulas.gate_activation(module, "forward")
        if activation is None or not all(map(wrappers.is_bare, acts)):
            return False
        self._forwards[module] = functools.partial(self._mlp, module, first, activation)
        return True

    def _mlp(
        self,
        module: Any,
        first: Function,
        activation: Any,
        own: Function,
        /,
        *args: Any,
        **rest: Any,
    ) -> Any:
        if rest or len(args) != 1 or not self._runs(*args) or not self._runs(joint := first(*args)):
            return own(*args, **rest)
        gated = _kernels().gate(joint, activation)
        del joint
        return module.down_proj(gated)

    def _gate(self, activation: formulas.Activation, own: Function, joint: Tensor) -> Tensor:
        return _kernels().gate(joint, activation) if self._runs(joint) else own(joint)

    # Norms, and the residual stream that passes through them.

    def _norm_of(self, layer: Any, states: Any, dtype: torch.dtype | None = None) -> _Norm | None:
        kind, weight = own_class(layer), layer.weight
        if not (self._runs(states) and type(weight) in PLAIN_TENSORS):
            return None
        if weight.shape != states.shape[-1:] or not weight.is_contiguous():
            return None
        rule = formulas.norm_rule(kind, kind.forward, dtype or states.dtype, weight.dtype)
        return rule and _Norm(weight, _kernels().Gain(rule[0], formulas.epsilon(layer)), rule[1])

    def _norm(self, layer: Any, narrows: bool, own: Function, /, *args: Any, **rest: Any) -> Any:
        """`narrows` says that only matmuls read the result, and would round it."""
        if rest or len(args) != 1:
            return own(*args, **rest)
        if type(stream := args[0]) is not _Residual:
            norm = self._norm_of(layer, stream)
            return own(stream) if norm is None else _kernels().rms_norm(stream, None, *norm)[0]
        states, branch = stream.states, stream.branch
        dtype = None if branch is None else torch.promote_types(states.dtype, branch.dtype)
        if (norm := self._norm_of(layer, states, dtype)) is None:
            return own(stream.value())
        dtype = autocast_dtype(norm.dtype, states.device) if narrows else norm.dtype
        out, stream.states = _kernels().rms_norm(states, branch, norm.weight, norm.gain, dtype)
        stream.branch = None
        return out

    def _may_defer(self, parent: Any, norms: list[Any]) -> bool:
        """No hook may be shown an object that is not a tensor."""
        is_wanted = self._backend != "torch" and self._reach(parent) == Reach.DEFERRED
        return is_wanted and all(formulas.is_simple_norm(x) and wrappers.is_bare(x) for x in norms)

    def _add_stream_norms(self, layer: Any) -> bool:
        children = {name: x for name, x in layer._modules.items() if x is not None}
        norms = {name: x for name, x in children.items() if "Norm" in own_class(x).__name__}
        if not (norms and self._may_defer(layer, list(norms.values()))):
            return False
        if any(x._forward_pre_hooks or x._backward_hooks for x in children.values()):
            return False
        # A router may read its input in fp32, where rounding would send a token to other experts.
        has_router = any("experts" in x._modules for x in (layer, *children.values()))
        for name, norm in norms.items():
            narrows = name == "input_layernorm" or not has_router
            self._forwards[norm] = functools.partial(self._norm, norm, narrows)
        return True

    def _layer(
        self, layer: Any, forward: Function, own: Function, /, *args: Any, **rest: Any
    ) -> Any:
        if self._reach(layer) < Reach.DEFERRED or not (args and self._runs(args[0])):
            return forward(own, *args, **rest)
        result = forward(own, _Residual(args[0]), *args[1:], **rest)
        return (result[0].value(), *result[1:]) if type(result) is tuple else result.value()

    # The rotary embedding, and the norms of queries and keys that come before it.

    def _add_head_norms(self, attention: Any) -> bool:
        norms = [attention._modules.get(name) for name in ("q_norm", "k_norm")]
        if None in norms or not self._may_defer(attention, norms):
            return False
        for norm in norms:
            self._forwards[norm] = functools.partial(self._head_norm, attention, norm)
        return True

    def _head_norm(self, attention: Any, layer: Any, own: Function, states: Any) -> Any:
        if self._reach(attention) == Reach.DEFERRED and states.dim() == 4:
            norm = self._norm_of(layer, states)
            if norm is not None:
                return _Unnormed(states, norm)
        return self._norm(layer, False, own, states)

    def _suits_rotary(self, query: Any, key: Any, cos: Any = None, sin: Any = None) -> bool:
        if not all(map(self._runs, (query, key, cos, sin))):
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

    def _rotary(self, own: Function) -> Function:
        def normed(x: Any) -> Any:
            return _kernels().rms_norm(x.states, None, *x.norm)[0] if type(x) is _Unnormed else x

        def call(*args: Any, **options: Any) -> Any:
            if options or len(args) != 4:
                return own(*map(normed, args), **options)
            query, key, cos, sin = args
            norms: Any = None
            dtype = None
            if type(query) is type(key) is _Unnormed and query.norm[1:] == key.norm[1:]:
                norms = query.norm.weight, key.norm.weight, key.norm.gain
                dtype = key.norm.dtype
                query, key = args[0].states, args[1].states
            else:
                args = query, key, cos, sin = tuple(map(normed, args))
            if self._suits_rotary(query, key, cos, sin):
                sizes = query.shape[3], cos.shape[2]
                if result := formulas.rotary_dtype(own, dtype or query.dtype, cos.dtype, *sizes):
                    result = autocast_dtype(result, cos.device)  # as attention would round it
                    return _kernels().rotate(query, key, (cos, sin), result, norms)
            return own(*map(normed, args))

        return call
