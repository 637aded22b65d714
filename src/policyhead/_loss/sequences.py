"""Sums over each sequence's live tokens: in a fixed order, and across context-parallel ranks."""

from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from policyhead._runtime import checks, collectives


class Sequences:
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
