"""The tree's attention, as an attention implementation of transformers'."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from policyhead._hf import overrides
from policyhead._packing.attention import tree_attention
from policyhead._packing.packs import Tree
from policyhead._runtime.operands import AttentionRules


class TreeMask:
    """Takes the place of a layer's attention mask. The rest of the mask is the tree itself."""

    def __init__(self, window: int | None) -> None:
        self.window = window

    def __getitem__(self, index: Any) -> "TreeMask":
        """Gemma 4 cuts its masks down to the rows that `logits_to_keep` names, which are all."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(x, slice) and x in (slice(None), slice(0, None)) for x in parts):
            raise TypeError("it reads a part of its attention mask, which a tree does not have")
        return self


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
    """transformers' attention function. `trial.py` has seen that the model sets no other option.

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


def _attend_as_usual(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, Any]:
    """A compiled layer cannot tell whose call it is in, and so comes here from plain calls too."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if isinstance(mask, TreeMask):
        raise RuntimeError(
            "a compiled model was called while a step of policyhead's was running it. Call it from "
            "another thread only between steps"
        )
    if (own := module.config._attn_implementation_internal) in (None, "eager"):
        function = sys.modules[type(module).__module__].eager_attention_forward
    else:
        function = ALL_ATTENTION_FUNCTIONS[own]
    return function(module, query, key, value, mask, **options)


class Attention(NamedTuple):
    """An attention implementation, as transformers registers one."""

    name: str
    function: Callable[..., Any]
    mask: Callable[..., Any]

    def register(self) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface

        AttentionInterface.register(self.name, self.function)
        AttentionMaskInterface.register(self.name, self.mask)


TREE_ATTENTION = Attention("policyhead_tree", attend, tree_mask)
# A config's choice of attention, which its layers and its masks read at each call.
CHOICE = overrides.constant("_attn_implementation", when_compiled=TREE_ATTENTION.name)


def configs_in(modules: list[Any]) -> list[Any]:
    found = {id(x.config): x.config for x in modules if "config" in x.__dict__}
    return [x for x in found.values() if hasattr(x, "_attn_implementation_internal")]


def own_attention(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation_internal or "eager"
