"""A micro-batch: all that a loss needs but the model's output, and sums over its sequences."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from policyhead._head import gathered
from policyhead._head.records import Teacher
from policyhead._runtime import checks, collectives


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """One micro-batch. Its loss is `sum(weights * (policy_weights * policy + penalty))`.

    A per-token tensor has the shape of `targets`. A per-sequence one is `[S]` or `[S, 1]`, where
    sequences are the rows of a 2-D batch, or else what `seq_ids` says. Only `extras` can get a
    gradient. At a live token, a number that is not finite in the loss's dtype makes the loss raise.

    Args:
        targets: token ids, already shifted.
        mask: 1 where a token counts. None means `targets != -100`.
        advantages: per token or per sequence. None for an objective that needs none.
        weights: per token, from `loss_weights`.
        old_logp: per token, under the policy at the start of the update. None means on-policy:
            the ratio is exactly 1.
        ref_logp: per token, under the reference policy.
        sampler_logp: per token, as the sampler reported it; NaN where it did not.
        policy_weights: per token or per sequence. They scale the policy term, never a KL.
        seq_ids: per token: 0, 1, 2, ... within this micro-batch, or -1 for none.
        support: `[..., K]`, the ids that the sampler could draw, as for `linear_logprobs`.
        extra_ids: `[..., M]`, more ids to score. The objective gets `Tokens.extra_logp`.
        group: the ranks that batch-wide statistics span, such as an entropy quantile.
        context_group: the ranks that each hold a part of every sequence.
        extras: more tensors for a custom objective: per sequence, or with the shape of `targets`
            as their leading axes.
        teacher: for `objectives.distill` and `objectives.with_teacher`.
    """

    targets: Tensor
    mask: Tensor | None
    advantages: Tensor | None
    weights: Tensor
    old_logp: Tensor | None = None
    ref_logp: Tensor | None = None
    sampler_logp: Tensor | None = None
    policy_weights: Tensor | None = None
    seq_ids: Tensor | None = None
    support: Tensor | None = None
    extra_ids: Tensor | None = None
    group: collectives.Group = None
    context_group: "collectives.ProcessGroup | None" = None
    extras: Mapping[str, Tensor] | None = None
    teacher: Teacher | None = None

    def __post_init__(self) -> None:
        device = checks.integers("targets", self.targets).device
        checks.floats("weights", self.weights, device)
        for name, check in (
            ("mask", checks.tensor),
            ("weights", checks.floats),
            ("old_logp", checks.floats),
            ("ref_logp", checks.floats),
            ("sampler_logp", checks.floats),
            ("seq_ids", checks.integers),
        ):
            if (value := getattr(self, name)) is not None:
                checks.shaped(name, check(name, value, device), self.targets.shape)
        if self.support is not None or self.extra_ids is not None:
            gathered.check_shapes(self.targets, self.support, self.extra_ids)
        if not (self.extras is None or isinstance(self.extras, Mapping)):
            raise TypeError(f"extras must map names to tensors, got {type(self.extras).__name__}")
        for name, value in per_sequence(self).items():
            _check_per_sequence(self, name, value)
        if self.teacher is not None:
            checks.instance("teacher", self.teacher, Teacher)
        collectives.check("group", self.group)
        collectives.check("context_group", self.context_group, local=False)


def per_sequence(batch: Batch) -> dict[str, Tensor]:
    """Of the tensors that may be per token or per sequence, those that are not per token.

    The keys are their names in messages. Only an extra may have more axes after the tokens'.
    """
    shape, device = batch.targets.shape, batch.targets.device
    found = {}
    for name in ("advantages", "policy_weights"):
        value = getattr(batch, name)
        if value is not None and checks.tensor(name, value, device).shape != shape:
            found[name] = value
    for key, value in (batch.extras or {}).items():
        if checks.tensor(extra_name(key), value, device).shape[: len(shape)] != shape:
            found[extra_name(key)] = value
    return found


def extra_name(key: str) -> str:
    return f"extras[{key!r}]"


def _check_per_sequence(batch: Batch, name: str, value: Tensor) -> None:
    shape = tuple(batch.targets.shape)
    is_column = value.dim() >= 1 and value.shape[1:] in ((), (1,))
    if batch.seq_ids is not None:
        fits, other = is_column, "or be [S] or [S, 1], one per id in seq_ids"
    elif len(shape) == 2:
        fits = is_column and len(value) == shape[0]
        other = f"or be ({shape[0]},) or ({shape[0]}, 1), one per row"
    else:
        fits, other = False, "since without seq_ids only a 2-D batch has sequences"
    if not fits:
        raise ValueError(
            f"{name} must have the shape of targets, {shape}, {other}; got {tuple(value.shape)}"
        )


class Sequences:
    """Sums over each sequence's live tokens, in a fixed order and over context-parallel ranks."""

    def __init__(
        self, ids: Tensor, count: int | None, group: "collectives.ProcessGroup | None"
    ) -> None:
        """`ids` holds each live token's sequence, in rising order and below `count`, if known."""
        self.ids, self.count, self.group = ids, count, group

    def part(self, rows: slice) -> "Sequences":
        """Whole sequences, numbered afresh so that a chunk does no work for the others."""
        if rows == slice(0, len(self.ids)):
            return self
        first = bisect_right(self.host_offsets, rows.start) - 1
        end = bisect_left(self.host_offsets, rows.stop)
        return Sequences(self.ids[rows] - first, end - first, None)

    @cached_property
    def host_offsets(self) -> list[int]:
        return self.offsets.tolist()  # a host sync: chunk sizes depend on it

    @cached_property
    def offsets(self) -> Tensor:
        count = self.count
        if count is None:
            count = int(self.ids[-1]) + 1 if len(self.ids) else 0  # a host sync
        # A rank may hold no token of the last sequences, yet must join their sums.
        count = max(collectives.gather(count, self.group, self.ids.device))
        return torch.searchsorted(self.ids, torch.arange(count + 1, device=self.ids.device))

    @cached_property
    def lengths(self) -> Tensor:
        """For each token, the live tokens of its sequence."""
        return self._shared(self.offsets.diff())

    def _shared(self, totals: Tensor) -> Tensor:
        if self.group is not None and totals.numel():
            dist.all_reduce(totals, group=self.group)
        return totals[self.ids]

    def summed(self, values: Tensor) -> Tensor:
        """`sum`, outside autograd."""
        wide = values.to(checks.float64_if_supported(values.device))
        if len(values):
            totals = torch.segment_reduce(wide, "sum", offsets=self.offsets, unsafe=True)
        else:
            totals = wide.new_zeros(len(self.offsets) - 1, *values.shape[1:])
        return self._shared(totals).to(values.dtype)

    def sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its sequence."""
        return _Sum.apply(self, values)


class _Sum(torch.autograd.Function):
    """A symmetric linear map, and so its own backward. Autograd's would use atomics."""

    @staticmethod
    def forward(ctx: Any, sequences: Sequences, values: Tensor) -> Tensor:
        ctx.sequences = sequences
        return sequences.summed(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.sequences.sum(grad)
