"""Runs a pack through a Hugging Face model, which need not be patched, and leaves it as it was."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._backends import interface as backends
from policyhead._head.records import Compute, Head
from policyhead._packing.attention import tree_attention
from policyhead._packing.packs import Pack, Tree
from policyhead._runtime.operands import AttentionRules, upload
from policyhead.integrations import _fusion, _layers, _recurrent
from policyhead.integrations._finish import LogitTransform
from policyhead.integrations._head_call import HeadInterceptor

# Takes `[rows, width, H]` hidden states and the head, or logits and None.
Fn = Callable[[Tensor, Head | None], Any]

# Not the public setter, which also overwrites the settings of a config's parts.
_SLOT = "_attn_implementation_internal"
_OWN_ATTENTION: dict[int, str | None] = {}  # by the id of each config that has ours for now


class TreeMask:
    """Takes the place of a layer's attention mask. The rest of the mask is the tree itself."""

    def __init__(self, window: int | None) -> None:
        self.window = window


def tree_mask(*, local_size: int | None = None, **_: Any) -> TreeMask:
    return TreeMask(local_size)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, Any]:
    """transformers' attention function. `_trial.py` has seen that the model sets no other option.

    The tree travels in the model's keywords, which checkpointing replays in the backward.
    """
    tree: Tree | None = options.get("policyhead_tree")
    if tree is None:
        return _attend_as_usual(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or query.shape[3] ** -0.5
    rules = AttentionRules(
        tree.ends, tree.positions, attention_mask.window, scale, options.get("softcap")
    )
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    out = tree_attention(
        query, key, value, rules, options.get("s_aux"), options["policyhead_backend"]
    )
    return out[None], None


def _attend_as_usual(module: Any, *args: Any, **options: Any) -> tuple[Tensor, Any]:
    """One backward may recompute an ordinary call of the model as well as a tree."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    config = module.config
    ours, own = getattr(config, _SLOT), _OWN_ATTENTION[id(config)]
    setattr(config, _SLOT, own)  # which FlashAttention reads to choose its version
    try:
        if own in (None, "eager"):
            return sys.modules[type(module).__module__].eager_attention_forward(
                module, *args, **options
            )
        return ALL_ATTENTION_FUNCTIONS[own](module, *args, **options)
    finally:
        setattr(config, _SLOT, ours)


class Attention(NamedTuple):
    """An attention implementation, as transformers registers one."""

    name: str
    function: Callable[..., Any]
    mask: Callable[..., Any]


TREE_ATTENTION = Attention("policyhead_tree", attend, tree_mask)


def own_attention(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation or "eager"


@contextlib.contextmanager
def _attending(model: Any, attention: Attention) -> Iterator[None]:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(attention.name, attention.function)
    AttentionMaskInterface.register(attention.name, attention.mask)
    found = [x.config for x in _layers.modules(model) if "config" in x.__dict__]
    # In a backward through several trees, an outer block has changed them already.
    configs = {id(x): x for x in found if hasattr(x, _SLOT) and id(x) not in _OWN_ATTENTION}
    for key, config in configs.items():
        _OWN_ATTENTION[key] = getattr(config, _SLOT)
        setattr(config, _SLOT, attention.name)
    try:
        yield
    finally:
        for key, config in configs.items():
            setattr(config, _SLOT, _OWN_ATTENTION.pop(key))


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """The caller's autocast spans the whole step, and would keep a 16-bit copy of every weight."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


@dataclass(frozen=True)
class Runner:
    wrapper: Any  # what the caller passed
    model: Any  # the `PreTrainedModel` inside it
    compute: Compute
    # None takes the model's first output as it is: its logits, or a backbone's states.
    transform: LogitTransform | None
    recurrent: bool = False  # it has layers that `_recurrent.py` must wrap

    @contextlib.contextmanager
    def on_trees(self, attention: Attention = TREE_ATTENTION) -> Iterator[None]:
        """It must last through the backward, in which checkpointing runs the layers again."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(_attending(self.model, attention))
            if self.recurrent:
                stack.enter_context(_recurrent.following_trees(self.model))
            yield

    @contextlib.contextmanager
    def set_up_for(self, pack: Pack) -> Iterator[None]:
        """Around a pass and its backward. Rows need only the model's own attention."""
        backend = self.compute.backend
        with contextlib.ExitStack() as stack:
            if pack.tree is not None:
                stack.enter_context(self.on_trees())
            if backends.runs_triton(backend, self.wrapper.device, self.model.dtype):
                stack.enter_context(_fusion.fusing_layers(self.model, backend))
            yield

    def tokens_of(self, pack: Pack) -> dict[str, Any]:
        """The model's keywords for a pack."""
        device = self.wrapper.device
        device = torch.device("cpu") if device.type == "meta" else device  # as when offloaded
        ids = upload(pack.ids, device)
        if pack.tree is None:
            return {"input_ids": ids}
        return {
            "input_ids": ids,
            "position_ids": upload(pack.tree.positions.long()[None], device),
            # Without a mask, transformers waits for the device to look for packed sequences.
            "attention_mask": torch.ones_like(ids),
            "policyhead_tree": pack.tree,
            "policyhead_backend": self.compute.backend,
        }

    def run(
        self, pack: Pack, fn: Fn, *, routers: bool = False, confirm: bool = False
    ) -> tuple[Any, Any]:
        """`fn`'s result, and the model's output. A tree needs `on_trees` around the call."""
        inputs = self.tokens_of(pack) | {"use_cache": False, "return_dict": True}
        if hasattr(self.model.config.get_text_config(), "output_router_logits"):
            inputs["output_router_logits"] = routers
        width, wrapper = pack.ids.shape[1], self.wrapper
        if not torch.is_grad_enabled() and isinstance(
            wrapper, torch.nn.parallel.DistributedDataParallel
        ):
            wrapper = wrapper.module  # DDP would wait for the other ranks, to broadcast buffers

        def on_own_tokens(states: Tensor, head: Head | None) -> Any:
            torch.clear_autocast_cache()  # which Accelerate's own autocast has filled all the same
            # Prompt tuning puts tokens of its own in front.
            return fn(states if states.shape[1] == width else states[:, -width:], head)

        with _without_autocast_cache():
            if self.transform is None:
                outputs = wrapper(**inputs)
                return on_own_tokens(outputs[0], None), outputs
            call = HeadInterceptor(on_own_tokens, self.transform, self.compute)
            with call.installed(_layers.linear_layers(_layers.head_of(self.model))):
                outputs = wrapper(**inputs)
        return call.collect(outputs.logits, self.transform if confirm else None), outputs
