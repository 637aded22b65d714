"""How a model's rollouts may be laid out, so that each gets what it would get alone.

| Layout | A pass holds | Right if |
|---|---|---|
| tree | one row, in which a shared token stands once | only our attention mixes tokens |
| rows | right-padded rows | the model is causal |
| alone | one whole rollout | always |
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from policyhead._hf import wrappers
from policyhead._hf.foreign import Site
from policyhead._hf.router import RouterLoss
from policyhead._hf.transform import LogitTransform
from policyhead._packing.plan import KINDS, Kind

_CPU = torch.device("cpu")


def dropout_note(because: str) -> str:
    """For `Profile.warn_once`, where `because` says why the loss is no sum over rollouts."""
    return (
        f"shares no prefix, since its dropout needs a mask for each rollout: {because}. To share, "
        "turn dropout off, with disable_dropout=True in TRL or model.eval() in a loop of your own"
    )


def _kept_keys(config: Any) -> int | None:
    """How many keys a sparse indexer lets each query see."""
    if blocks := getattr(config, "index_topk_blocks", None):
        return blocks * config.index_block_size
    return getattr(config, "index_topk", None) or getattr(config, "indexer_budget", None)


@dataclass(frozen=True)
class Positions:
    """How a model's treatment of positions depends on the length of a call.

    Attributes:
        table: it has learnt embeddings for only this many.
        is_rotary: otherwise it has none, or fixed ones.
        rescaled_above: a longer call gets other rotary frequencies, for all its tokens.
        is_dynamic: those differ for each length, and stay until a short call resets them.
        sparse_above: in a longer call an indexer chooses keys, and the call's length decides
            between those of equal score.
    """

    table: int | None = None
    is_rotary: bool = True
    rescaled_above: int | None = None
    is_dynamic: bool = False
    sparse_above: int | None = None

    @classmethod
    def of(cls, model: Any) -> "Positions":
        config = model.config.get_text_config()
        most = getattr(config, "max_position_embeddings", None)
        rope = getattr(config, "rope_parameters", None) or {}
        usual = cls(is_rotary=bool(rope), sparse_above=_kept_keys(config))
        for own in [rope, *(x for x in rope.values() if isinstance(x, dict))]:  # by kind of layer
            if own.get("rope_type") == "longrope":
                default = getattr(config, "original_max_position_embeddings", most)
                above = own.get("original_max_position_embeddings", default)
                return dataclasses.replace(usual, rescaled_above=above)
            if "dynamic" in own.get("rope_type", ""):
                return dataclasses.replace(usual, rescaled_above=most, is_dynamic=True)
        if rope or most is None:
            return usual
        words = wrappers.token_embedding(model)
        sizes = {
            x.num_embeddings
            for x in wrappers.modules(model)
            if isinstance(x, nn.Embedding) and x is not words
        }
        return dataclasses.replace(usual, table=most if sizes & {most, most + 2} else None)

    def regime(self, length: int) -> int:
        """The shortest call that treats tokens as one of this length does; 0 for the usual.

        Rollouts may be in one pass only if this is equal.
        """
        if self.sparse_above is not None and length > self.sparse_above:
            return length
        if self.rescaled_above is None or length <= self.rescaled_above:
            return 0
        return length if self.is_dynamic else self.rescaled_above + 1


@dataclass(frozen=True)
class Layout:
    """What the trial has found of a model in one state. The defaults are those of a usual model.

    Attributes:
        kind: the first of the layouts above that is right for it.
        reason: why that is not the tree.
        share: False if rollouts may not have a token in common.
        has_dropout: rollouts that share a token also share the masks of its dropout.
        why_not_left_padding: why padding on the left of a row changes its results, or empty.
        positions: its own, and then its teacher's.
        transform: None takes the model's first output as it is: logits, or a backbone's states.
        why_logits: why the head is not served, so that the model forms its logits; or empty.
        recurrent: it has layers that `recurrent.py` must make follow a tree.
        tree_layers: how many times a pass on a tree reads that tree.
        own_attention_is_fast: on rows that need no mask.
        is_tried: False only during the trial.
        effects: the lines of foreign code whose results the trial saw go into the model.
        router: the router loss that its config asks for.
        outputs: the size of the vocabulary that it predicts.
        device: of the head.
        dtype: of its hidden states.
        autocast: the dtype of its matmuls under the caller's autocast or a wrapper's, if any.
        is_rounded: some of its arithmetic is in 16 bits.
    """

    kind: Kind = "tree"
    reason: str = ""
    share: bool = True
    has_dropout: bool = False
    why_not_left_padding: str = ""
    positions: tuple[Positions, ...] = (Positions(),)
    transform: LogitTransform | None = None
    why_logits: str = ""
    recurrent: bool = False
    tree_layers: int = 0
    own_attention_is_fast: bool = True
    is_tried: bool = True
    effects: frozenset[Site] = frozenset()
    router: RouterLoss | None = None
    outputs: int = 0
    device: torch.device = _CPU
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    is_rounded: bool = False

    @property
    def matmul_dtype(self) -> torch.dtype:
        return self.autocast or self.dtype

    def regime(self, length: int) -> tuple[int, ...]:
        return tuple(x.regime(length) for x in self.positions)

    def why_padding_matters(self, width: int, on_the_left: bool) -> str | None:
        """Why rows that somebody else padded to this width may not get what they get alone."""
        if self.kind == "alone":
            return self.reason
        if any(self.regime(width)):
            return (
                "its rows are long enough to change the model's rotary frequencies or its keys. "
                "Shorter prompts or completions would avoid that"
            )
        return (self.why_not_left_padding or None) if on_the_left else None

    def with_teacher(self, teacher: "Layout") -> "Layout":
        """The student's layout, held back to what its teacher can run too."""
        both = dataclasses.replace(
            self,
            share=self.share and teacher.share,
            positions=self.positions + teacher.positions,
            own_attention_is_fast=self.own_attention_is_fast and teacher.own_attention_is_fast,
        )
        if KINDS.index(teacher.kind) <= KINDS.index(self.kind):
            return both
        reason = f"for its teacher, {teacher.reason}"
        return dataclasses.replace(both, kind=teacher.kind, reason=reason)
