"""What the plug-in does to a model that verl builds, and how a step gets the plain one back."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from verl.utils.ulysses import get_ulysses_sequence_parallel_world_size

from policyhead._hf.forwards import offloads_activations
from policyhead._hf.overrides import own_class
from policyhead._hf.sharing import Sharing
from policyhead._packing.plan import Packing
from policyhead._runtime import undo

Forward = Callable[..., Any]
_LIMITS = ("max_tokens", "memory_bytes")  # of `Packing`
# verl replaces the forward of the class, so a second model of that class no longer shows its own.
_own_forwards: dict[type, Forward] = {}
_thread = threading.local()  # has `is_plain` set while a step of ours runs the model


def packing_of(config: Any) -> Packing | None:
    """What the user's `override_config` asks for. None if it does not ask for sharing."""
    limits: dict[str, Any] = {name: getattr(config, f"policyhead_{name}", None) for name in _LIMITS}
    if getattr(config, "policyhead_share_prefixes", False):
        return Packing(**limits)
    for name, value in limits.items():
        if value is not None:
            raise ValueError(f"policyhead_{name} needs policyhead_share_prefixes=True")
    return None


def remember_forward(model: Any) -> None:
    """Call it before verl gives the model's class a forward with a fused head."""
    _own_forwards.setdefault(type(model), type(model).forward)


def _class_that_verl_saw(model: Any) -> Any:
    """FSDP2 has since given the model a subclass of it."""
    return next(base for base in own_class(model).__mro__ if base in _own_forwards)


def is_verls(forward: Forward) -> bool:
    return forward.__module__.startswith("verl.")


def own_forward(model: Any) -> Forward:
    return _own_forwards[_class_that_verl_saw(model)]


def share_within_calls(model: Any) -> None:
    """In the backbone, so that it serves verl's fused head and the model's own logits alike."""
    shared = Sharing().forward_for(model, None, None)

    def refuse_ulysses(*_: Any) -> None:  # whose group is set only while the model runs
        if get_ulysses_sequence_parallel_world_size() > 1:
            raise ValueError("policyhead_share_prefixes needs ulysses_sequence_parallel_size=1")

    def forward(own: Forward, /, *args: Any, **inputs: Any) -> Any:
        if getattr(_thread, "is_plain", False):
            return own(*args, **inputs)
        return shared(own, *args, **inputs)

    model.base_model.register_forward_pre_hook(refuse_ulysses)
    model.base_model.forward = functools.partial(forward, model.base_model.forward)


def _offloader_of(module: Any) -> Any:
    return inspect.getclosurevars(vars(module)["forward"]).nonlocals["handler"]


def reset_offloading(model: Any) -> None:
    """verl counts its layers up in a forward and down in the backward. A failed pass stops that."""
    if (layer := next(filter(offloads_activations, model.modules()), None)) is not None:
        handler = _offloader_of(layer)._offload_ctx.offload_handler
        handler.groupid_reset()
        handler.offloaded_group_count = 0
        handler.tensor_tag_to_buf.clear()
        handler.group_offload_mapping.clear()


def _unwrap_offloaded_head(head: Any) -> None:
    """verl's offloading of activations takes a head that is its own FSDP2 unit for a last layer.

    We run the head in our own way, but the layer before it is fetched back only when the backward
    passes the end of that last one. So that end is marked at the head's input instead.
    """
    if not offloads_activations(head):
        return
    handler = _offloader_of(head)

    def mark_the_end(head: Any, inputs: tuple[Tensor]) -> Tensor | None:
        return handler._sync_func(*inputs) if head.training and torch.is_grad_enabled() else None

    undo.replace(head, forward=head.forward.__wrapped__)
    undo.on_exit(head.register_forward_pre_hook(mark_the_end).remove)


def make_plain(model: Any) -> None:
    """Until the block ends, the model has its own forward, and its backbone shares nothing.

    verl's fused forward neither calls the head nor hands a tree on to the layers.
    """
    kind = _class_that_verl_saw(model)
    if is_verls(kind.forward):
        undo.on_exit(functools.partial(setattr, kind, "forward", kind.forward))
        kind.forward = _own_forwards[kind]
    _unwrap_offloaded_head(model.get_output_embeddings())
    undo.replace(_thread, is_plain=True)
