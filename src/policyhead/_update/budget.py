"""What a pass needs of `Packing.memory_bytes`, and what is left of that for the head.

It is pure arithmetic. `find_budget.py` reads the models.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from policyhead._head.plan import limits_for
from policyhead._hf.footprint import Cost, Footprint, Size
from policyhead._hf.recomputation import Recompute
from policyhead._packing.plan import Extent

# The 16-bit copies of the weights, and the head's odds, may each take this much of the budget. More
# would cost the activations more than it gains.
_SHARE_OF_COPIES, _SHARE_OF_HEAD = 1 / 8, 1 / 8
_GPU_SCRATCH = 256 << 20  # cuBLAS's workspaces, and the partial sums of our kernels
_LEAST_HEAD_ROWS = 16
# Tensors as wide as the hidden states that lie outside the layers: for each token of a pass, from
# the embedding and the last norm; and for each that is scored, on the way to the head and back.
_WIDE_FOR_EACH_TOKEN, _WIDE_FOR_EACH_SCORED = 5, 4


class Shape(NamedTuple):
    """All that the budget reads of a model beside its `Footprint`. Sizes are in bytes."""

    state: int = 0  # one token's hidden state, in the dtype of sums
    logits: int = 0  # one token's, in that dtype
    forms_logits: bool = False
    copies: int = 0  # 16-bit copies of the layers' weights, if they are wider
    gathered: int = 0  # sharded weights and their gradients, while they are whole
    head_copies: int = 0  # the head's weight in 16 bits, and its gradient's sums in 32
    head_gradient: int = 0  # a pass's gradients, until they are added to those before them
    embedding_gradient: int = 0
    layer_gradient: int = 0
    layer_weights: int = 0  # in one layer, as a count
    odds: int = 0  # one token's, as the head stores them
    embedded: int = 0  # one token's rows of all the embeddings, in the dtype of sums
    adapters: int = 0  # the joint copies that the fused layers keep of them
    virtual_tokens: int = 0  # that prompt tuning puts in front of each row


class Needs(NamedTuple):
    """One model's."""

    shape: Shape = Shape()
    # Of trees or of rows. It may run the model, so all ranks must ask at once.
    footprint: Callable[[bool], Footprint] = lambda on_tree: Footprint()


_NOTHING, _CPU = Needs(), torch.device("cpu")


@dataclass(frozen=True)
class Budget:
    """The same on every rank. The default has room for anything.

    Attributes:
        size: the bytes that a call may allocate beyond the weights and their gradients.
        limit: what the caller has set, above which `size` may not be raised.
        model: the one that is trained or scored.
        teacher: its teacher, if it has one.
        held: the bytes of the step's results, for all its tokens.
        for_each_scored: the bytes of a token's columns and losses in a pass.
        workspace: the head's, if the caller has set it.
        device: where the model runs.
        unallocated: the bytes of the gradients, if there are none yet.
        borrowed: those of them that a pass may fill with activations.
        may_copy: False if the longest rollout needs the room that 16-bit copies would take.
    """

    size: int | None = None
    limit: int | None = None
    model: Needs = _NOTHING
    teacher: Needs | None = None
    held: int = 0
    for_each_scored: int = 0
    workspace: int | None = None
    device: torch.device = _CPU
    unallocated: int = 0
    borrowed: int = 0
    may_copy: bool = True

    def for_an_only_pass(self) -> "Budget":
        """Its backward frees each layer's activations as it makes that layer's gradients."""
        return dataclasses.replace(self, borrowed=self.unallocated)

    @functools.cached_property
    def keeps_copies(self) -> bool:
        copies = self.model.shape.copies + (self.teacher.shape.copies if self.teacher else 0)
        return self.may_copy and copies <= _SHARE_OF_COPIES * (self.size or 0)

    @functools.cached_property
    def _always(self) -> int:
        shapes = [x.shape for x in (self.model, self.teacher) if x is not None]
        weights = sum(x.copies * self.keeps_copies + x.gathered + x.adapters for x in shapes)
        return self.held + weights + _GPU_SCRATCH * (self.device.type == "cuda")

    @functools.cached_property
    def _head_fixed(self) -> int:
        return self.model.shape.head_copies + (
            self.teacher.shape.head_copies if self.teacher else 0
        )

    def _least_workspace(self, one: Extent) -> int:
        """A quarter of a workspace is the backend's, and the rest holds rows of logits."""
        shape = self.model.shape
        logits = shape.logits * 3 if self.teacher else shape.odds
        row, limits = (logits + 2 * shape.state) * 4 // 3, limits_for(self.device)
        most = min(limits.workspace, int(_SHARE_OF_HEAD * (self.size or 0)))
        rows = max(_LEAST_HEAD_ROWS * row, min(min(one.scored, limits.chunk) * row, most))
        return self.workspace or self._head_fixed + rows

    def _beside_the_head(self, one: Extent, size: Size, kept: Cost | None) -> tuple[int, int]:
        """What is held while the head runs, and the most that is held at any other time."""
        shape, on_tree = self.model.shape, not size.pairs
        held = self._always + shape.embedded * _WIDE_FOR_EACH_TOKEN * size.tokens
        held += 3 * shape.logits * size.tokens * shape.forms_logits
        scored = (shape.state * _WIDE_FOR_EACH_SCORED + self.for_each_scored) * one.scored
        layer, before = self.model.footprint(on_tree).working.at(size), 0
        if self.teacher is not None:
            theirs, footprint = self.teacher
            held += theirs.state * one.scored
            before = held + theirs.embedded * _WIDE_FOR_EACH_TOKEN * size.tokens
            before += footprint(on_tree).working.at(size)
        if kept is None:
            return held + scored, max(before, held + layer)
        # A tied head's gradient waits for the embedding's, and their sum may be a third tensor.
        last = held + 2 * shape.head_gradient + shape.embedding_gradient
        first_layer = held + shape.head_gradient + 2 * layer + shape.layer_gradient
        held += kept.at(size) + shape.head_gradient - self.borrowed
        # The peak comes when the backward begins or when it ends.
        ending = max(last, first_layer) - shape.head_gradient if self.borrowed else last
        return held + scored, max(before, ending, held + layer + shape.layer_gradient)

    def choices(self, on_tree: bool, has_graph: bool) -> tuple[Recompute, ...]:
        """The fastest first."""
        return self.model.footprint(on_tree).choices if has_graph else (Recompute(),)

    def _held(self, one: Extent, on_tree: bool, choice: int | None) -> tuple[int, int]:
        kept = None if choice is None else self.model.footprint(on_tree).kept[choice]
        virtual = max(x.shape.virtual_tokens for x in (self.model, self.teacher) if x is not None)
        size = Size.of(one.tokens + one.rows * virtual, one.rows, one.width + virtual, on_tree)
        return self._beside_the_head(one, size, kept)

    def needs(self, one: Extent, on_tree: bool, choice: int | None) -> int:
        """The peak of a pass under that one of `choices`, or with None under no graph."""
        at_the_head, elsewhere = self._held(one, on_tree, choice)
        return max(at_the_head + self._least_workspace(one), elsewhere)

    def fits(self, one: Extent, on_tree: bool, choice: int | None) -> bool:
        return self.size is None or self.needs(one, on_tree, choice) <= self.size

    def workspace_for(self, one: Extent, on_tree: bool, choice: int | None) -> int | None:
        """The head gets all that the layers leave, as far as it can use it."""
        if self.workspace or self.size is None or not self.model.shape.logits:
            return self.workspace
        left = self.size - self._held(one, on_tree, choice)[0]
        useful = self._head_fixed + limits_for(self.device).workspace
        return max(min(left, useful), self._least_workspace(one))

    def enough_for(self, one: Extent, on_tree: bool, choice: int | None) -> "Budget":
        """The least budget, from this one up, in which the pass fits."""
        if self.fits(one, on_tree, choice):
            return self
        budget = dataclasses.replace(self, may_copy=False)
        while not budget.fits(one, on_tree, choice):  # since the head's share grows with it
            budget = dataclasses.replace(budget, size=budget.needs(one, on_tree, choice))
        return budget
