"""Chooses chunk and tile sizes from a call's shape and its workspace. Pure arithmetic."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from policyhead._backends.matmul import padded_width

MIB = 1 << 20


class Limits(NamedTuple):
    workspace: int  # the least that the default workspace is
    spare: int  # for a backend's own temporaries
    chunk: int  # rows of stored odds at which the matmuls reach full speed
    least_chunk: int  # below this, adding to d weight costs more than a fourth matmul
    tile: int  # rows and columns of a recomputed tile
    skip_work: int  # the rows * V * H from which finding zero gradients repays a host sync
    lead_work: int  # the rows * columns * H of a matmul that lasts as long as that sync
    odds: int = 0  # a chunk grows to hold this many, so that it outlasts the host's work on it


# Whole waves of 128-row tiles on 132 processors. For other sizes cuBLAS may pick a slower tile.
_WAVE = 132 * 128
GPU = Limits(4096 * MIB, 96 * MIB, 4096, 1024, 8192, 1 << 38, _WAVE << 23, 600 * MIB)
CPU = Limits(256 * MIB, 32 * MIB, 512, 32, 2048, 0, 0)


def limits_for(device: torch.device) -> Limits:
    return CPU if device.type == "cpu" else GPU


def require_workspace(workspace: int | None, smallest: int) -> None:
    if workspace is not None and workspace < smallest:
        raise ValueError(
            f"workspace_bytes={workspace} is too small for this call; the smallest that will do "
            f"is {smallest}"
        )


class Wanted(NamedTuple):
    """Which gradients somebody needs."""

    hidden: bool
    weight: bool
    bias: bool

    @property
    def head(self) -> bool:
        return self.weight or self.bias


class Tiles(NamedTuple):
    rows: int
    columns: int
    joint: bool  # one recomputation serves both d hidden and d weight


class Backlog(NamedTuple):
    """What the backward of two passes has before it."""

    rows: int  # to recompute
    held: int  # bytes that the forward saved
    gathered: bool  # their hidden states must be copied
    direct: bool  # one chunk's matmul could write d weight itself


@dataclass(frozen=True)
class Costs:
    """A call's sizes, in elements and in bytes."""

    vocab: int
    width: int  # H
    odds_size: int  # bytes of one stored odd
    sum_size: int  # bytes of one accumulator
    copies: int  # a cast or contiguous copy of the weight, and the bias's accumulators
    accumulators: int  # fp32 d weight, unless that is the gradient returned
    fused: bool  # the backend recomputes a tile with no temporaries of its own

    @property
    def stored_row(self) -> int:
        """A row's odds, and its hidden state as gathered or as scaled."""
        return (padded_width(self.vocab) + self.width) * self.odds_size

    @property
    def summed_row(self) -> int:
        return self.width * self.sum_size

    @property
    def working_row(self) -> int:
        return self.stored_row + self.summed_row

    def tile(self, rows: int, columns: int) -> int:
        """The gradient tile, its hidden states, and the accumulators along both sides."""
        tile = rows * (padded_width(columns) + self.width) * self.odds_size
        return tile + (rows + columns) * self.summed_row


class Plan:
    def __init__(self, costs: Costs, limits: Limits, workspace: int | None, thins: bool) -> None:
        self.costs, self.limits = costs, limits
        # The spare quarter must hold one row's partial sums, and the rest a one-element tile.
        smallest = costs.copies + 16 * costs.sum_size * max(costs.width, 16) + costs.vocab
        require_workspace(workspace, smallest)
        self.chunk = limits.chunk * min(4, max(1, limits.odds // (limits.chunk * costs.vocab or 1)))
        spares = 1 + thins  # thinning gathers rows of the weight into the second
        if workspace is None:
            single_pass = costs.accumulators + self.chunk * costs.working_row
            workspace = costs.copies + max(limits.workspace, spares * limits.spare + single_pass)
        self.spare = min(limits.spare, (workspace - costs.copies) // 4)
        self.thins = thins and self.spare >= 64 * costs.vocab + 8 * costs.summed_row
        self.room = workspace - costs.copies - (1 + self.thins) * self.spare

    def skipping_pays(self, rows: int) -> bool:
        return rows * self.costs.vocab * self.costs.width >= self.limits.skip_work

    def thinning_pays(self, rows: int) -> bool:
        return self.thins and self.skipping_pays(rows)

    @property
    def most_thin_columns(self) -> int:
        """Above this many, moving the kept columns costs more than it saves."""
        return self.costs.vocab * 2 // 3

    def thin_columns(self, element_size: int) -> int:
        """How many kept rows of the weight, or of its gradient, to gather at a time."""
        return _aligned((self.spare - 32 * self.costs.vocab) // (self.costs.width * element_size))

    def lead(self, rows: int) -> int:
        """The columns of d weight to compute while waiting to learn which rows to skip."""
        columns = min(self.limits.lead_work // (rows * self.costs.width), self.costs.vocab // 4)
        return _aligned(columns) if self.skipping_pays(rows) and not self.thins else 0

    def outruns_host(self, rows: int) -> bool:
        """Whether a chunk's first matmul ends before the host can have launched the objective."""
        work = rows * self.costs.vocab * self.costs.width
        return work < 12 * self.limits.lead_work and not self.thins

    def early_jacobian(self, n: int) -> bool:
        """Whether to save d logp / d hidden beside all odds, which keeps the device busy."""
        return self.outruns_host(n) and 2 * n * self.costs.working_row <= self.room

    def scoring_rows(self, stored_rows: int = 0) -> int:
        """Rows per chunk when odds are only summed. Their hidden states may need gathering."""
        room = self.room - stored_rows * self.costs.stored_row
        return max(1, min(4 * self.limits.chunk, room // self.costs.summed_row))

    def _chunk(self, n: int, held: int) -> int | None:
        fit = (self.room - held) // self.costs.working_row
        if fit < min(n, self.limits.least_chunk):
            return None
        most = min(fit, self.chunk)
        even = -(-n // -(-n // most))  # no short last chunk
        return min(most, -(-even // 128) * 128)

    def jacobian_rows(self, n: int) -> int | None:
        """Rows per chunk if d logp / d hidden should be saved instead of odds."""
        if n <= self.chunk and self.kept_rows(n) == n:
            return None
        return self._chunk(n, n * self.costs.summed_row)

    def single_pass_rows(self, n: int, longest: int = 1) -> int | None:
        """Rows per chunk of the single pass, or None if two passes are better or must do."""
        costs = self.costs
        # Keeping every row's odds needs no accumulators and is faster, so it may take a bit more.
        peak = self.chunk * costs.stored_row + costs.accumulators
        cheaper = n * costs.stored_row + costs.accumulators // 2 <= peak * 5 // 4
        if cheaper and self.kept_rows(n) == n:
            return None
        rows = self._chunk(n, costs.accumulators)
        if rows is None or longest * costs.working_row > self.room - costs.accumulators:
            return None
        return max(rows, longest)

    def kept_rows(self, n: int) -> int:
        """How many rows' odds the forward keeps for the backward."""
        costs, side = self.costs, self.limits.tile
        least = costs.tile(1, 1)
        tile = max(least, min(self.room // 8, costs.tile(min(n, side), min(costs.vocab, side))))
        if n * costs.stored_row + tile <= self.room:
            return n
        # Each row that is not kept needs accumulators for d hidden instead.
        free = self.room - tile - max(n * costs.summed_row * 4 // 3, least)
        rows = free // costs.stored_row
        # A few kept rows save less than the accumulators that they force on d weight cost.
        return _aligned(rows) if rows >= max(self.limits.least_chunk, n // 32) else 0

    def hidden_rows(self, held: int) -> int:
        """Rows of d hidden to sum at a time from kept odds."""
        return _aligned(max(1, (self.room - held) // self.costs.summed_row))

    def tiles(self, backlog: Backlog, wanted: Wanted) -> Tiles:
        """Of the tiles that fit, the one that passes over accumulators least often."""
        costs, n = self.costs, max(backlog.rows, 1)
        room = self.room - backlog.held + self.spare * costs.fused
        left = room - backlog.rows * costs.summed_row
        joint = wanted.hidden and wanted.head and left >= max(room // 4, costs.tile(1, 1))
        room = left if joint else room
        per_row = costs.width * costs.odds_size * backlog.gathered
        per_row += costs.summed_row * (wanted.hidden and not joint)
        options = [(math.inf, 1, 1)]
        for halvings in range(n.bit_length() + 1):
            rows = -(-n // (1 << halvings))
            rows = min(n, -(-rows // 128) * 128) if rows > 128 else rows
            summed = wanted.weight and not (backlog.direct and rows == n)
            fit = (room - rows * per_row) // (rows * costs.odds_size + summed * costs.summed_row)
            columns = min(fit, 2 * self.limits.tile**2 // max(rows, self.limits.tile // 2))
            columns = costs.vocab if columns >= padded_width(costs.vocab) else _slab(columns)
            if columns:
                options.append(((1 + summed) / rows + 2 / columns, rows, columns))
        return Tiles(*min(options)[1:], joint)


def _aligned(length: int) -> int:
    """Rounded down to whole matmul tiles, if it holds one."""
    return length // 128 * 128 or length


def _slab(columns: int) -> int:
    """Rounded down so that slabs start on aligned addresses, and a tile's rows need no padding."""
    return max(0, columns // 256 * 256 or columns // 8 * 8)
