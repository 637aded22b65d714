"""Puts fused forwards, and our choice of what to recompute, in the place of a model's own."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from policyhead._hf import overrides, recomputation, wrappers
from policyhead._hf.fused import call_own
from policyhead._hf.fusion import Fusion
from policyhead._hf.recomputation import Recompute

Function = Callable[..., Any]
_FLAG = overrides.constant("gradient_checkpointing", when_compiled=False)
_WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "CheckpointWrapper"


def offloads_activations(module: Any) -> bool:
    names = getattr(module.__dict__.get("forward"), "__globals__", {})
    return names.get("__name__") == "verl.utils.activation_offload"


def offloading_only_graphs(own: Any, /, *args: Any, **kwargs: Any) -> Any:
    """verl counts the layers up in a forward, and only a backward counts them down again."""
    return (own if torch.is_grad_enabled() else own.__wrapped__)(*args, **kwargs)


def _past_offloading(own: Any, /, *args: Any, **kwargs: Any) -> Any:
    return own.__wrapped__(*args, **kwargs)


def _past_checkpointing(wrapper: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper._checkpoint_wrapped_module(*args, **kwargs)


class Forwards:
    """For one runner, to whose overrides it is added.

    Args:
        fusion: None leaves the layers' arithmetic as it is.
        recompute: None leaves that to each layer's own flag and function.
        tap: is given each decoder layer, its forward and its arguments, and must call it.

    Attributes:
        recompute: for the next passes.
        chooses: whether that has any effect. See `recomputation.is_ours_to_choose`.
    """

    def __init__(
        self, fusion: Fusion | None, recompute: Recompute | None, tap: Function | None = None
    ) -> None:
        self.fusion, self.recompute, self._tap = fusion, recompute, tap
        self._inner: dict[Any, Function] = {}  # for each layer that has been called
        self._fused: set[Any] = set()
        self.chooses = False  # `add_to` finds these two
        self._holder: Any = None

    def add_to(self, holder: overrides.Overrides, model: Any, modules: list[Any]) -> None:
        """`modules` are the model's and its wrappers'."""
        # Weakly, since it holds our methods, and a cycle would keep the model alive.
        self._holder, layers = weakref.proxy(holder), recomputation.decoder_layers(model)
        self.chooses = recomputation.is_ours_to_choose(model, modules, layers)
        if not self.chooses and recomputation.is_compiled(modules):
            self.fusion = None
        if self.fusion is not None:
            # A layer's parts are looked at when it is first called, so that the GPU need not wait.
            apart = frozenset([model.get_output_embeddings(), *(layers if self.chooses else ())])
            self._fuse(wrappers.modules(model, apart), [], set(layers) if self._tap else set())
        if self.chooses and self.recompute is not None:
            for wrapper in wrappers.find(model, *_WRAPPER):
                self._set(wrapper, "forward", functools.partial(_past_checkpointing, wrapper))
        for number, layer in enumerate(layers if self.chooses or self._tap else ()):
            self._set(layer, "forward", functools.partial(self._layer, number, layer))
            holder.set(layer, _FLAG, False)

    def _set(self, module: Any, name: str, method: Function) -> None:
        member = overrides.redirect if name in vars(module) else overrides.method
        self._holder.set(module, member(name), method)

    def _fuse(self, modules: list[Any], streams: list[Any], wrapped: set[Any]) -> None:
        """The forwards of the layers in `wrapped` are kept for `_layer` to call."""
        for module, name, method in self.fusion.methods(modules, streams) if self.fusion else ():
            if module in wrapped and name == "forward":
                self._inner[module] = method
            elif module not in self._fused:  # one that layers share must replay as it ran
                self._fused.add(module)
                self._set(module, name, method)

    def _layer(self, number: int, layer: Any, own: Function, /, *args: Any, **options: Any) -> Any:
        if layer not in self._inner:
            if self.chooses:
                self._fuse(wrappers.modules(layer), [layer], {layer})
            inner = _past_offloading if offloads_activations(layer) else call_own
            self._inner.setdefault(layer, inner)
        forward = functools.partial(self._inner[layer], own)
        if self._tap is not None:
            return self._tap(layer, forward, *args, **options)
        return recomputation.run(self.recompute, number, layer, forward, *args, **options)

    def release(self) -> None:
        if self.fusion is not None:
            self.fusion.release()
