"""Chooses the faster forwards for a model's parts. The update and the sampler's twin both ask here.

transformers spells a layer as some sixty small operations, in fp32 under TRL's defaults, and on a
GPU those take as long as its matmuls. Each part that `formulas.py` knows gets a forward from
`fused.py` instead, and any other, such as Liger's, runs as it is.
"""

import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from policyhead._hf import foreign, formulas, fused, wrappers
from policyhead._hf.fused import call_own
from policyhead._hf.overrides import own_class
from policyhead._hf.projections import Projections, is_linear

Function = Callable[..., Any]
_GATED = ("gate_proj", "up_proj")
# Layers of one parent that are given the same input.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    _GATED,
)


class Reach(enum.IntEnum):
    """How far the work of a parent's children may be joined."""

    APART = 0
    PROJECTIONS = 1  # siblings share a matmul
    DEFERRED = 2  # and the parent is handed stand-ins for tensors


class Fusion:
    """It lasts for one call of ours, in which no weight changes.

    Args:
        backend: with `"torch"`, only the linear layers are fused.
        reach: for the classes of parent that cannot take all of it.
        trying: lower `reach` wherever a parent's forward fails, and run that again.
        decodes: there is one token in each row, so each launch counts.
    """

    def __init__(
        self, backend: str, reach: Mapping[type, Reach], trying: bool = False, decodes: bool = False
    ) -> None:
        self.reach, self.trying, self.decodes = dict(reach), trying, decodes
        self.has_kernels = self._rotates = backend != "torch"
        self._keeps_copies, self._projections = False, list[Projections]()
        self._with_rotary = functools.cache(fused.with_rotary)

    def methods(self, modules: list[Any], layers: list[Any]) -> list[tuple[Any, str, Function]]:
        """Modules, their methods' names, and faster ones, which take the own and its arguments.

        Args:
            modules: with parents before their children, and without the head. The model itself
                must be among the first that are given.
            layers: those of them that are decoder layers, and may be handed a `Residual`.
        """
        # PEFT's layers read and change the weights of their parts, so those are never entered.
        found, inside = [], set[Any]()
        for module in modules:
            if module not in inside:
                found.append(module)
            if module in inside or "base_layer" in module._modules:
                inside.update(module._modules.values())
        # A rotary from the package `kernels` hides inside transformers' function.
        self._rotates &= not any(vars(x).get("_use_kernels") for x in found)
        choice = _Choice(self, {x for x in found if is_linear(x, four_bits=not self.decodes)})
        for module in found:
            if module not in choice.forwards and "forward" not in vars(module):
                choice.add(module, module in layers)
        each = ("forward", choice.forwards), ("_apply_gate", choice.gates)
        return [(module, name, x) for name, methods in each for module, x in methods.items()]

    def keep_copies(self, keeps: bool) -> None:
        """Round each weight to 16 bits only once, and not for every matmul."""
        self._keeps_copies = keeps
        for group in self._projections:
            group.keeps_copy = keeps

    def release(self) -> None:
        """Free the copies now, even if an exception's traceback holds on to the forwards."""
        for group in self._projections:
            group.release()

    def reach_of(self, parent: Any) -> Reach:
        return self.reach.get(own_class(parent), Reach.DEFERRED)

    def group(self, layers: list[Any]) -> Projections:
        self._projections.append(group := Projections(layers, self._keeps_copies, self.decodes))
        return group

    def rotating(self, kind: Any) -> Function | None:
        return self._with_rotary(kind.forward) if self._rotates else None

    def as_far_as(self, least: Reach, parent: Any, forward: Function, other: Function) -> Function:
        """`forward`, which in a trial gives way to `other` once the parent's reach has fallen."""

        def either(*args: Any, **options: Any) -> Any:
            return (forward if self.reach_of(parent) >= least else other)(*args, **options)

        return either if self.trying else forward

    def tried(
        self, parent: Any, groups: list[Projections], forward: Function, /, *args: Any, **rest: Any
    ) -> Any:
        if any(type(x) is fused.Residual for x in (*args, *rest.values())):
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
                if not self.reach_of(parent):
                    raise
                self.reach[own_class(parent)] = Reach(self.reach_of(parent) - 1)
                for group in groups:
                    group.release()


class _Choice:
    """The forwards of some modules. A parent is added first, and may choose for its children."""

    def __init__(self, fusion: Fusion, linears: set[Any]) -> None:
        self._fusion, self._linears = fusion, linears
        self.forwards, self.gates = dict[Any, Function](), dict[Any, Function]()

    def add(self, module: Any, is_layer: bool) -> None:
        if module in self._linears:
            self.forwards[module] = functools.partial(fused.linear, self._fusion.group([module]), 0)
        elif not module._modules or "_apply_gate" in vars(own_class(module)):
            if self._fusion.has_kernels:
                self._add_leaf(module)
        elif not (self._fusion.has_kernels and self._add_mlp(module)):
            self._add_parent(module, is_layer)

    def _add_leaf(self, module: Any) -> None:
        if formulas.is_simple_norm(module):
            self.forwards[module] = functools.partial(fused.norm, module, False)
        elif "_apply_gate" in vars(own_class(module)):
            activation = formulas.gate_activation(module, "_apply_gate")
            if activation is not None and all(map(wrappers.is_bare, module._modules.values())):
                self.gates[module] = functools.partial(fused.gate, activation)

    def _add_mlp(self, module: Any) -> bool:
        children = module._modules
        if "down_proj" not in children:
            return False
        others = children.keys() - {"down_proj", *formulas.ACTIVATION_NAMES}
        is_pair = others == set(_GATED) and self._linears.issuperset(map(children.get, _GATED))
        if not (is_pair or others == {"gate_up_proj"}):
            return False
        acts = (children[x] for x in children.keys() & formulas.ACTIVATION_NAMES)
        activation = formulas.gate_activation(module, "forward")
        if activation is None or not all(map(wrappers.is_bare, acts)):
            return False
        pair = self._fusion.group([children[x] for x in _GATED]) if is_pair else None
        first = children["gate_up_proj"] if pair is None else pair.joint
        self.forwards[module] = functools.partial(fused.mlp, module, first, activation)
        return True

    def _add_parent(self, module: Any, is_layer: bool) -> None:
        fusion, kind = self._fusion, own_class(module)
        forward: Function = call_own
        if (rotating := fusion.rotating(kind)) is not None:
            forward = functools.partial(fused.instead, rotating, module)
        # What foreign code does in a trial says nothing of what it will do.
        if fusion.reach_of(module) and not foreign.is_foreign(kind.forward):
            groups = self._add_siblings(module)
            defers = rotating is not None and self._add_head_norms(module)
            if is_layer and self._add_stream_norms(module):
                streaming, defers = functools.partial(fused.on_a_stream, forward), True
                forward = fusion.as_far_as(Reach.DEFERRED, module, streaming, forward)
            if fusion.trying and (groups or defers):
                forward = functools.partial(fusion.tried, module, groups, forward)
        if forward is not call_own:
            self.forwards[module] = forward

    def _add_siblings(self, parent: Any) -> list[Projections]:
        groups, fusion = [], self._fusion
        for names in _SIBLINGS:
            if self._linears.issuperset(layers := list(map(parent._modules.get, names))):
                groups.append(group := fusion.group(layers))
                for number, layer in enumerate(layers):
                    joint = functools.partial(fused.linear, group, number)
                    self.forwards[layer] = fusion.as_far_as(
                        Reach.PROJECTIONS, parent, joint, call_own
                    )
        return groups

    def _may_defer(self, parent: Any, norms: list[Any]) -> bool:
        """No hook may be shown an object that is not a tensor."""
        is_wanted = self._fusion.has_kernels and self._fusion.reach_of(parent) == Reach.DEFERRED
        return is_wanted and all(formulas.is_simple_norm(x) and wrappers.is_bare(x) for x in norms)

    def _add_head_norms(self, attention: Any) -> bool:
        norms = [attention._modules.get(name) for name in ("q_norm", "k_norm")]
        if None in norms or not self._may_defer(attention, norms):
            return False
        for norm in norms:
            later, now = (
                functools.partial(fused.head_norm, norm),
                functools.partial(fused.norm, norm, False),
            )
            self.forwards[norm] = self._fusion.as_far_as(Reach.DEFERRED, attention, later, now)
        return True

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
            self.forwards[norm] = functools.partial(fused.norm, norm, narrows)
        return True
