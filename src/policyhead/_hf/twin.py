"""A model's twin, for sampling: the same layers on the same weights, in modules of its own.

A twin is built for each call and then dropped, so it always has the weights and the adapter of the
moment. It is in eval mode and has no wrappers, and we may change it as we like. The model itself
is not changed. Only gathered weights, and the 16-bit copies that autocast would make, take memory.
"""

import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from policyhead._head.records import Head
from policyhead._hf import attention, experts, foreign, parallel, recomputation, wrappers
from policyhead._hf.fusion import Fusion, Reach
from policyhead._hf.head import forward_slot, head_of, linear_layers
from policyhead._hf.intercept import head_from
from policyhead._hf.layout import Layout
from policyhead._hf.overrides import own_class
from policyhead._hf.runner import REPACKS
from policyhead._runtime import checks, undo

# What a wrapper has put on a module. A twin's forward must be its own.
_WRAPPING = ("forward", "_old_forward", "_original_forward", "_hf_hook", "_compiled_call_impl")
_INSIDE = ("_checkpoint_wrapped_module", "_orig_mod")


class Rules(NamedTuple):
    """Of one layer's attention."""

    window: int | None
    scale: float
    softcap: float | None
    sinks: Tensor | None


class CachedPass(Protocol):
    """Knows of earlier tokens. It answers the layers that need those, in their order."""

    def attend(self, new: tuple[Tensor, Tensor, Tensor], rules: Rules) -> Tensor:
        """From the new tokens' queries, keys and values, each `[tokens, heads, width]`."""

    def recur(self, kind: str, own: Callable[..., Any], *args: Tensor, **options: Any) -> Any:
        """In place of `own`, a convolution, a delta rule or a state space; see `recurrent.py`."""


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    """The `CachedPass` travels where a tree would."""
    scale = options.get("scaling") or query.shape[3] ** -0.5
    new = tuple(x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    rules = Rules(attention_mask.window, scale, options.get("softcap"), options.get("s_aux"))
    return options["policyhead_tree"].attend(new, rules)[None], None


_ATTENTION = attention.Attention("policyhead_cache", _attend, attention.tree_mask)


class _AtTheHead(Exception):
    """Ends a twin's forward. The sampler forms the logits itself, for the rows that need them."""


def _stop(head: Callable[[], Head], hidden: Tensor) -> Tensor:
    raise _AtTheHead(hidden, head)


def _own_forward(module: Any) -> Any:
    """The one that stands on the instance, if any, from under Accelerate's."""
    return vars(module).get(forward_slot(module))


def _is_method(forward: Any) -> bool:
    """Whether it stands in for the class's, as Liger's do, and declares that it wraps no other."""
    return inspect.ismethod(forward) and not hasattr(forward, "__wrapped__")


def why_no_twin(wrapper: Any) -> str | None:
    modules = wrappers.modules(wrapper)
    for forward in map(_own_forward, wrappers.modules(wrappers.unwrapped(wrapper))[1:]):
        if forward is not None and foreign.is_foreign(forward) and not _is_method(forward):
            return f"a function of your own, {foreign.name_of(forward)}, replaces a layer's forward"
    for hook in (x for module in modules for x in module._forward_pre_hooks.values()):
        if type(hook).__module__.startswith("torch.nn.utils"):  # as for pruning
            return f"a hook, {foreign.name_of(hook)}, makes a weight anew in each forward"
    weights = [x for module in modules for x in dict.values(module._parameters) if x is not None]
    if parallel.fsdp1_units(wrapper):
        return "it is sharded by FSDP1"
    meshes = {x.device_mesh for x in weights if checks.is_dtensor(x)}
    is_parallel = any("tp" in (mesh.mesh_dim_names or ()) for mesh in meshes)
    if is_parallel or (meshes and not parallel.fsdp2_units(wrapper)):
        return "it is tensor-parallel"
    if len({x.device for x in weights}) > 1 or any(x.is_meta for x in weights):
        return "its weights lie on several devices, or are offloaded"
    return None


class Twin:
    """It lasts until the block ends. Under FSDP2 or ZeRO-3, all ranks must make theirs at once.

    Args:
        layout: the model's, which must be a tree with a head that is served.
        backend: with `"triton"`, its norms, rotary embedding, gates and experts run as kernels.
        reach: of its `Fusion`. None keeps every layer's own forward.
        copies: keep 16-bit copies of the weights that autocast would round in every step.
    """

    def __init__(
        self,
        model: Any,
        layout: Layout,
        backend: str,
        reach: Mapping[type, Reach] | None,
        copies: bool,
    ) -> None:
        self.device, self._layout = layout.device, layout
        self._configs: dict[int, Any] = {}
        self._weights: dict[tuple[int, torch.dtype | None], Tensor] = {}
        self._twins: dict[int, Any] = {}
        self._fusion: Fusion | None = None
        undo.on_exit(self._release)
        self._model = self._twin(model)
        modules = wrappers.modules(self._model)
        _ATTENTION.register()
        for config in self._configs.values():
            if hasattr(config, "_attn_implementation_internal"):
                config._attn_implementation_internal = _ATTENTION.name
                vars(config).update(
                    {x: False for x in vars(config) if x.startswith("output_router")}
                )
        heads = [self._twins[id(x)] for x in linear_layers(head_of(model))]
        if reach is not None:
            inside_head = {id(x) for head in heads for x in wrappers.modules(head)}
            others = [x for x in modules if id(x) not in inside_head]
            self._fuse(others, backend, reach, copies)
        for layer in heads:
            head = functools.cache(functools.partial(self._head, layer, copies))
            layer.forward = functools.partial(_stop, head)

    def _fuse(
        self, modules: list[Any], backend: str, reach: Mapping[type, Reach], copies: bool
    ) -> None:
        layers = recomputation.decoder_layers(self._model)
        self._fusion = Fusion(backend, reach, decodes=True)
        self._fusion.keep_copies(copies)
        for module, name, method in self._fusion.methods(modules, layers):
            setattr(module, name, functools.partial(method, getattr(module, name)))
        if backend == "triton":
            experts.fuse(modules, self._layout.autocast if copies else None)

    def _twin(self, module: Any) -> Any:
        while inner := next((module._modules[x] for x in _INSIDE if x in module._modules), None):
            module = inner
        if (twin := self._twins.get(id(module))) is not None:
            return twin
        twin = self._twins[id(module)] = object.__new__(own_class(module))
        nn.Module.__init__(twin)  # no hooks
        own, fresh = vars(module), vars(twin)
        for name in own.keys() - fresh.keys() - {*_WRAPPING}:
            # A dict may be a cache that eval mode fills, as DoRA's is.
            fresh[name] = dict(own[name]) if type(own[name]) is dict else own[name]
        if REPACKS in fresh:
            fresh[REPACKS] = False
        fresh.update(_buffers=dict(module._buffers), training=False)
        forward, is_root = _own_forward(module), len(self._twins) == 1
        if _is_method(forward) and not is_root and forward.__func__ is not type(twin).forward:
            fresh["forward"] = types.MethodType(forward.__func__, twin)
        if "config" in own:
            fresh["config"] = copy.deepcopy(own["config"], self._configs)
        if own.get("rope_type") in ("dynamic", "longrope"):
            # It would wait for the device to learn what we know: no row is long enough to rescale.
            fresh["rope_type"], twin._buffers["inv_freq"] = "default", module.original_inv_freq
        for name, weight in dict.items(module._parameters):
            is_cast = isinstance(module, nn.Linear)
            twin._parameters[name] = None if weight is None else self._whole(weight, is_cast)
        twin._modules.update(
            {name: x if x is None else self._twin(x) for name, x in module._modules.items()}
        )
        return twin

    def _whole(self, weight: Any, is_cast: bool) -> Any:
        """A sharded weight is gathered in the dtype that it computes in."""
        if not parallel.is_shard(weight):
            return weight
        dtype = (is_cast and self._layout.autocast) or self._layout.dtype
        if (key := (id(weight), dtype)) not in self._weights:
            self._weights[key] = parallel.gathered(weight, self.device, dtype)
        return self._weights[key]

    def _head(self, layer: Any, copies: bool) -> Head:
        assert self._layout.transform is not None
        head = head_from(layer, self._layout.transform)
        if copies and self._layout.autocast is not None:
            return dataclasses.replace(head, weight=head.weight.to(self._layout.autocast))
        return head

    def __call__(self, ids: Tensor, positions: Tensor, the_pass: CachedPass) -> tuple[Tensor, Head]:
        """`[tokens, H]` hidden states, and the head."""
        dtype = self._layout.autocast
        try:
            with torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False):
                self._model(
                    input_ids=ids[None], position_ids=positions[None], use_cache=False,
                    attention_mask=torch.ones_like(ids)[None], policyhead_tree=the_pass,
                )  # fmt: skip
        except _AtTheHead as stop:
            hidden, head = stop.args
            stop.__traceback__ = None  # whose frames hold the layers' tensors
            return hidden[0], head()
        raise RuntimeError("the model's forward never called its head")

    def _release(self) -> None:
        """Free the copies now. The twin's modules refer to each other, so a `del` would not."""
        if (fusion := vars(self).get("_fusion")) is not None:
            fusion.release()
        for module in vars(self).get("_twins", {}).values():
            vars(module).clear()
        vars(self).clear()
