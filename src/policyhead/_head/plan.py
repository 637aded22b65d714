"""Decides how a call runs, from its shape and its workspace alone. It is pure arithmetic.

`Budget` says what fits in memory. `plan` turns that into a `Schedule`, which `execute.py` follows.
To see each call's schedule, set the logger `policyhead` to the level `DEBUG`.
"""

import functools
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from policyhead._backends.matmul import padded_width, size, spans

MIB = 1 << 20
_log = logging.getLogger("policyhead")


class Limits(NamedTuple):
    """A device's tuning. Work is counted in multiply-adds: rows * columns * H."""

    workspace: int  # the default workspace, unless the single pass needs more
    backend_bytes: int  # the part of it for a backend's own temporaries
    chunk: int  # rows of stored odds at which the matmuls reach full speed
    least_chunk: int  # below this, adding to d weight costs more than a fourth matmul
    tile: int  # rows and columns of a recomputed tile
    skip_work: int  # the work from which finding the rows with no gradient repays a host sync
    overlap_work: int  # the work of a matmul that lasts as long as that sync
    chunk_odds: int = 0  # a chunk grows to hold this many, so that it outlasts the host's work
    chunk_work: int = 0  # or to take this much work, for the same reason
    most_workspace: int = 1 << 62  # the default workspace is never larger


# Tuned on an H200, whose matmuls do about 330 T multiply-adds a second. In this file, a name in
# backquotes beside a constant is the case of `python -m benchmarks` that shows its effect.
GPU = Limits(
    workspace=4096 * MIB,  # `frozen`: it keeps the odds of about 12,000 tokens
    backend_bytes=96 * MIB,  # `score-4096`: the partial sums of 16,384 rows fit in one launch
    chunk=4096,  # `dense-4096`
    least_chunk=1024,  # `small-workspace`
    tile=8192,  # `long`
    skip_work=5 << 36,  # `rollout` and `short`: 1 ms of matmul
    overlap_work=132 * 128 << 23,  # `rollout`: 0.4 ms, in whole waves on 132 processors
    chunk_odds=600 * MIB,  # `vocab-50k`
    chunk_work=5 << 38,  # `dense-896`: 4 ms of matmul
)
# The case `small`. A CPU has no queue of work to keep full, so a sync costs nothing.
CPU = Limits(256 * MIB, 32 * MIB, 512, 32, 2048, skip_work=0, overlap_work=0)

# The host takes about as long as this many syncs to launch an objective and its gradient (`short`).
_OBJECTIVE_SYNCS = 12
# The schedule `kept_odds`, if it keeps them all, needs no accumulators for d weight and is the
# faster. So it may take this much more memory than the single pass would (`rollout`).
_KEPT_ODDS_ALLOWANCE = 5 / 4
# The share of the columns above which moving them costs more than pruning saves (`tolerance-flat`).
_MOST_KEPT_COLUMNS = 2 / 3
# TRL's head takes a little more than d weight in fp32 plus this share of the default workspace
# (`trl-memory-2048`, `trl-memory-4096`).
_LEAN_SHARE = 1 / 12
# Two models' logits in fp32 take over four times the bytes of bf16 odds, so their chunk is smaller.
# This share fits 3 GiB. Time hardly depends on it: a whole chunk is 4% faster (`distill-kl`).
_LOGIT_CHUNK_SHARE = 0.36
# Stored logits get one spare row in this many, from which their gradient grows over them. A 16-bit
# gradient then takes two launches.
SPARE_ROW_EVERY = 6
_ONE_PASS = "the loss can be formed a chunk at a time"
_TILE_ROWS = 128  # of the matmul kernels; chunks are whole tiles where they can be


@functools.cache
def limits_for(device: torch.device) -> Limits:
    if device.type == "cpu":
        return CPU
    if device.type == "mps":
        return fitted(GPU, torch.mps.recommended_max_memory())
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    return GPU if properties is None else fitted(GPU, properties(device).total_memory)


def fitted(limits: Limits, memory: int) -> Limits:
    """The default workspace is a sixteenth of a device's memory, and at most a sixth.

    Those shares are a judgement, not a measurement: they leave a small card room for its model.
    """
    return limits._replace(
        workspace=min(limits.workspace, memory // 16), most_workspace=memory // 6
    )


class NeedsGrad(NamedTuple):
    hidden: bool
    weight: bool
    bias: bool

    @property
    def head(self) -> bool:
        return self.weight or self.bias


@dataclass(frozen=True)
class Shape:
    """All that planning reads of a call but its number of rows, which takes a host sync."""

    vocab: int  # on this rank
    width: int  # H
    needs_grad: NeedsGrad
    odds_dtype: torch.dtype
    sum_size: int = 4  # bytes of one accumulator
    fixed_bytes: int = 0  # needed under any schedule, such as a cast copy of the weight and d bias
    accumulators: int = 0  # bytes of d weight in fp32, unless that is the gradient returned
    on_triton: bool = True  # which recomputes a tile with no temporaries of its own
    fp16_hidden: bool = False
    support: bool = False
    extra_ids: bool = False
    sharded: bool = False
    logit_row_bytes: int = 0  # of all that a row needs, if a teacher or a top-k stores fp32 logits
    from_logits: bool = False  # the logits exist already, so there is no matmul to plan

    @property
    def stored_row(self) -> int:
        """Bytes of a row's odds, and of its hidden state as gathered or as scaled."""
        return (padded_width(self.vocab) + self.width) * self.odds_dtype.itemsize

    @property
    def summed_row(self) -> int:
        """Bytes of the accumulators for one row of d hidden or of d weight."""
        return self.width * self.sum_size

    @property
    def working_row(self) -> int:
        return self.stored_row + self.summed_row

    def tile(self, rows: int, columns: int) -> int:
        """Bytes of a gradient tile, its hidden states, and the accumulators along both sides."""
        tile = rows * (padded_width(columns) + self.width) * self.odds_dtype.itemsize
        return tile + (rows + columns) * self.summed_row


class Tiles(NamedTuple):
    rows: int
    columns: int
    joint: bool  # one recomputation serves both d hidden and d weight


class RecomputeWork(NamedTuple):
    """The rows whose odds a backward must form again. Only then is their number known."""

    rows: int
    held: int  # bytes that the forward saved
    copied: bool  # their hidden states must be copied
    direct: bool  # one chunk's matmul could write d weight itself


def _require_workspace(workspace: int | None, smallest: int) -> None:
    if workspace is not None and workspace < smallest:
        raise ValueError(
            f"workspace_bytes={workspace} is too small for this call; the smallest that will do "
            f"is {smallest}"
        )


@dataclass(frozen=True)
class Budget:
    """A call's workspace, divided up; and how many rows or columns of each kind fit in it."""

    shape: Shape
    limits: Limits
    backend_bytes: int
    free_bytes: int = 0  # for odds, tiles and accumulators
    chunk: int = 0  # the most rows worth storing at a time
    prunes: bool = False

    @classmethod
    def of(
        cls, shape: Shape, limits: Limits, workspace: int | None, prunes: bool, lean: bool = False
    ) -> "Budget":
        """With no `workspace` it takes the default, which under `lean` is that of TRL's head."""
        # The backend's quarter must hold one row's partial sums, and the rest a one-element tile.
        smallest = shape.fixed_bytes + 16 * shape.sum_size * max(shape.width, 16) + shape.vocab
        _require_workspace(workspace, smallest)
        odds = max(limits.chunk_odds, limits.chunk_work // (shape.width or 1))
        growth = odds // (limits.chunk * shape.vocab or 1)
        chunk = limits.chunk * min(4, max(1, growth))
        if workspace is None and lean:
            d_weight = shape.vocab * shape.summed_row * shape.needs_grad.weight
            workspace = max(shape.fixed_bytes, d_weight) + int(limits.workspace * _LEAN_SHARE)
        elif workspace is None:
            # Pruning gathers rows of the weight, into as much memory again as the backend has.
            single_pass = shape.accumulators + chunk * shape.working_row
            wanted = max(limits.workspace, (1 + prunes) * limits.backend_bytes + single_pass)
            workspace = shape.fixed_bytes + min(wanted, limits.most_workspace)
        backend_bytes = min(limits.backend_bytes, (workspace - shape.fixed_bytes) // 4)
        prunes = prunes and backend_bytes >= 64 * shape.vocab + 8 * shape.summed_row
        free_bytes = workspace - shape.fixed_bytes - (1 + prunes) * backend_bytes
        return cls(shape, limits, backend_bytes, free_bytes, chunk, prunes)

    @classmethod
    def for_logits(cls, shape: Shape, limits: Limits, workspace: int | None) -> "Budget":
        """Logits that exist already are read in place, so only the backend needs memory."""
        _require_workspace(workspace, 256)
        return cls(shape, limits, min(limits.backend_bytes, workspace or limits.backend_bytes))

    def _work(self, rows: int) -> int:
        return rows * self.shape.vocab * self.shape.width

    def skipping_pays(self, rows: int, matmuls: int = 2) -> bool:
        """A row that is skipped saves this many matmuls: one, if its d hidden was formed early."""
        return self._work(rows) * matmuls >= 2 * self.limits.skip_work

    def is_host_bound(self, rows: int) -> bool:
        """Whether a chunk's first matmul ends before the host can have launched the objective."""
        return self._work(rows) < _OBJECTIVE_SYNCS * self.limits.overlap_work and not self.prunes

    def is_short(self, n: int) -> bool:
        """Whether a call is one chunk, with matmuls that hide the host only if all start early."""
        one_chunk = (self.stored_rows(n, self.shape.accumulators) or 0) >= n
        return one_chunk and self.is_host_bound(n) and self.skipping_pays(n)

    def overlap_columns(self, rows: int, matmuls: int) -> int:
        """The rows of d weight to compute while the host waits to learn which tokens to skip."""
        columns = min(self.limits.overlap_work // (rows * self.shape.width), self.shape.vocab // 4)
        return _whole_tiles(columns) if self.skipping_pays(rows, matmuls) and not self.prunes else 0

    @property
    def most_kept_columns(self) -> int:
        return int(self.shape.vocab * _MOST_KEPT_COLUMNS)

    def pruned_slab(self, element_size: int) -> int:
        """How many kept rows of the weight, or of its gradient, to gather at a time."""
        room = self.backend_bytes - 32 * self.shape.vocab  # the columns' masses and order
        return _whole_tiles(room // (self.shape.width * element_size))

    def scoring_rows(self, kept_rows: int = 0) -> int:
        """Rows per chunk when odds are only summed. Their hidden states may need gathering."""
        room = self.free_bytes - kept_rows * self.shape.stored_row
        return max(1, min(4 * self.limits.chunk, room // self.shape.summed_row))

    def stored_rows(self, n: int, held: int) -> int | None:
        """Rows per chunk of `n` beside `held` bytes, or None if too few fit to be worth it."""
        fit = (self.free_bytes - held) // self.shape.working_row
        if fit < min(n, self.limits.least_chunk):
            return None
        return _even_step(n, min(fit, self.chunk))

    def kept_rows(self, n: int) -> int:
        """How many rows' odds a forward can keep for the backward."""
        shape, side, free = self.shape, self.limits.tile, self.free_bytes
        least = shape.tile(1, 1)
        tile = max(least, min(free // 8, shape.tile(min(n, side), min(shape.vocab, side))))
        if n * shape.stored_row + tile <= free:
            return n
        # Each row that is not kept needs accumulators for d hidden instead, and `tiles` takes a
        # joint tile only if these leave a quarter of its room.
        rows = (free - tile - max(n * shape.summed_row * 4 // 3, least)) // shape.stored_row
        # A few kept rows save less than the accumulators that they force on d weight cost.
        return _whole_tiles(rows) if rows >= max(self.limits.least_chunk, n // 32) else 0

    def hidden_step(self, held: int) -> int:
        """Rows of d hidden to sum at a time from kept odds."""
        return _whole_tiles(max(1, (self.free_bytes - held) // self.shape.summed_row))

    def tiles(self, work: RecomputeWork) -> Tiles:
        """Of the tiles that fit, the one that passes over accumulators least often."""
        shape, needs, n = self.shape, self.shape.needs_grad, max(work.rows, 1)
        room = self.free_bytes - work.held + self.backend_bytes * shape.on_triton
        left = room - work.rows * shape.summed_row
        joint = needs.hidden and needs.head and left >= max(room // 4, shape.tile(1, 1))
        room, odds_size = left if joint else room, shape.odds_dtype.itemsize
        per_row = shape.width * odds_size * work.copied
        per_row += shape.summed_row * (needs.hidden and not joint)
        options = [(math.inf, 1, 1)]
        for halvings in range(n.bit_length() + 1):
            rows = _ceil_div(n, 1 << halvings)
            rows = min(n, _ceil_div(rows, _TILE_ROWS) * _TILE_ROWS) if rows > _TILE_ROWS else rows
            summed = needs.weight and not (work.direct and rows == n)
            fit = (room - rows * per_row) // (rows * odds_size + summed * shape.summed_row)
            columns = min(fit, 2 * self.limits.tile**2 // max(rows, self.limits.tile // 2))
            columns = shape.vocab if columns >= padded_width(shape.vocab) else _slab(columns)
            if columns:
                # Traffic per logit: a tile reads its slab of the weight and may add to that of
                # d weight, which its rows share; and it reads and writes its rows of d hidden.
                options.append(((1 + summed) / rows + 2 / columns, rows, columns))
        return Tiles(*min(options)[1:], joint)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _even_step(n: int, most: int) -> int:
    """A step of at most `most` rows that leaves no short last chunk."""
    even = _ceil_div(n, _ceil_div(n, most))
    return min(most, _ceil_div(even, _TILE_ROWS) * _TILE_ROWS)


def _whole_tiles(length: int) -> int:
    """Rounded down to whole matmul tiles, if it holds one."""
    return length // _TILE_ROWS * _TILE_ROWS or length


def _slab(columns: int) -> int:
    """Rounded down so that slabs start on aligned addresses, and a tile's rows need no padding."""
    return max(0, columns // 256 * 256 or columns // 8 * 8)


class KnownLoss(NamedTuple):
    """What planning needs of a loss, in order to evaluate it during the forward."""

    scope: str | None = None  # what one token's terms depend on; None if the loss is unknown
    logp_only: bool = (
        False  # no gradient is expected for the entropy; a wrong guess only costs time
    )
    # The rows at which sequences start, then their end; or None if chunks cannot follow them.
    # It takes a host sync, so it is called only if the answer matters.
    sequence_bounds: Callable[[], list[int] | None] = lambda: None


@dataclass(frozen=True)
class Schedule:
    """How a call's forward runs. It takes this many N x H x V matmuls, backward included:

    sums_only     1      Odds are summed and dropped. A backward, if any, recomputes them all.
    frozen_head   2      Each chunk's jacobian is saved, and the backward only scales its rows.
    single_pass   3      Each chunk's odds, loss and gradients are formed at once.
    kept_odds     3 to 5 The first chunk's odds are kept, and the backward recomputes the others.

    A teacher adds its own logits to the single pass, which makes 4. Or else it takes

    stored_logits 6      Each chunk's logits are formed in the forward, and again in the backward.
    """

    kind: Literal["sums_only", "frozen_head", "single_pass", "kept_odds", "stored_logits"]
    reason: str
    chunks: list[slice]
    early_jacobian: bool = False  # form the first chunk's, to keep the GPU busy during the loss
    overlap_columns: int = 0  # see `Budget.overlap_columns`

    @property
    def height(self) -> int:
        return max(map(size, self.chunks), default=0)

    def __str__(self) -> str:
        rows = " + ".join(str(size(chunk)) for chunk in self.chunks) or "0"
        early = ", with an early jacobian" if self.early_jacobian else ""
        return f"{self.kind} over {rows} rows{early}: {self.reason}"


def plan(budget: Budget, n: int, loss: KnownLoss | None = None) -> Schedule:
    """The schedule for `n` live rows. Without `loss`, that is not known until the backward."""
    choose = _with_stored_logits if budget.shape.logit_row_bytes else _with_odds
    schedule = choose(budget, n, loss or KnownLoss())
    _log.debug("%s", schedule)
    return schedule


def _with_stored_logits(budget: Budget, n: int, loss: KnownLoss) -> Schedule:
    shape, row_bytes = budget.shape, budget.shape.logit_row_bytes
    fit = 1 + budget.free_bytes // row_bytes  # the first row is among the fixed bytes
    # The chunk gives way to a long call's d hidden, so that the peak stays flat (`distill-long`).
    most = int(budget.chunk * _LOGIT_CHUNK_SHARE) - n * shape.summed_row // 2 // row_bytes
    step = _even_step(max(n, 1), min(fit, _whole_tiles(max(most, budget.chunk // 4, 1))))
    why_not = _against_single_pass(shape, loss)
    if not (n and any(shape.needs_grad)):
        why_not = "no gradient is needed"
    if why_not is None:
        chunks, why_not = _cut(n, step, fit, loss)
    if why_not is None:
        return Schedule("single_pass", _ONE_PASS, chunks)
    return Schedule("stored_logits", why_not, spans(n, step))


def _with_odds(budget: Budget, n: int, loss: KnownLoss) -> Schedule:
    shape, needs = budget.shape, budget.shape.needs_grad

    def sums_only(reason: str) -> Schedule:
        return Schedule("sums_only", reason, spans(n, budget.scoring_rows()))

    if not (n and any(needs)):
        return sums_only("no gradient is needed")
    if shape.odds_dtype == torch.float16:
        return sums_only("fp16 lacks the range to store odds")
    if shape.support:
        return sums_only("with a support, only the entropy spans the vocabulary")

    kept = budget.kept_rows(n)
    # A jacobian covers only logp's gradient. Extra ids and shards give the normaliser one too.
    may_use_jacobian = needs.hidden and not (shape.extra_ids or shape.sharded)
    chunks, why_not = _single_pass_chunks(budget, n, kept, loss)
    if why_not is None:
        height = max(map(size, chunks))
        early = may_use_jacobian and loss.logp_only and budget.is_host_bound(height)
        overlap = budget.overlap_columns(height, 1 if early and len(chunks) == 1 else 2)
        return Schedule("single_pass", _ONE_PASS, chunks, early, overlap)

    if may_use_jacobian and not needs.head and not (n <= budget.chunk and kept == n):
        step = budget.stored_rows(n, n * shape.summed_row)
        if step is not None:
            return Schedule(
                "frozen_head", f"{why_not}, and only d hidden is needed", spans(n, step)
            )

    if not kept:
        return sums_only(f"{why_not}, and too few odds fit to be worth keeping")
    early = may_use_jacobian and budget.is_host_bound(n)
    early = early and 2 * n * shape.working_row <= budget.free_bytes
    chunks = [slice(0, kept), *spans(n, budget.scoring_rows(kept), start=kept)]
    return Schedule("kept_odds", why_not, chunks, early)


def _against_single_pass(shape: Shape, loss: KnownLoss) -> str | None:
    if loss.scope is None:
        return "the loss is not known until the backward"
    if loss.scope == "batch":
        return "the objective needs the whole batch"
    if shape.sharded:
        return "the ranks of the head must join their results first"
    if shape.fp16_hidden:
        return "an fp16 d hidden would underflow before the loss scale arrives"
    return None


def _single_pass_chunks(
    budget: Budget, n: int, kept: int, loss: KnownLoss
) -> tuple[list[slice], str | None]:
    """The chunks of the single pass, or none and why it is not taken."""
    shape = budget.shape
    if reason := _against_single_pass(shape, loss):
        return [], reason
    if budget.is_short(n):  # d weight then starts before the metrics and the backward (`short`)
        return [slice(0, n)], None
    peak = budget.chunk * shape.stored_row + shape.accumulators
    # d weight in 16 bits is half as large as its accumulators.
    if kept == n and n * shape.stored_row + shape.accumulators // 2 <= peak * _KEPT_ODDS_ALLOWANCE:
        return [], "keeping all the odds is faster, in about as much memory"
    if (step := budget.stored_rows(n, shape.accumulators)) is None:
        return [], "the workspace cannot hold a chunk beside the accumulators of d weight"
    return _cut(n, step, (budget.free_bytes - shape.accumulators) // shape.working_row, loss)


def _cut(n: int, step: int, fit: int, loss: KnownLoss) -> tuple[list[slice], str | None]:
    """Chunks of about `step` rows and at most `fit` that the loss allows; or none, and why."""
    if loss.scope == "token":
        return spans(n, step), None
    if (bounds := loss.sequence_bounds()) is None:
        return [], "chunks cannot follow these sequences"
    sequences = list(itertools.pairwise(dict.fromkeys(bounds)))
    if (longest := max(end - start for start, end in sequences)) > fit:
        return [], "a sequence is longer than any chunk that fits"
    cuts = [0]
    for start, end in sequences:
        if end - cuts[-1] > max(step, longest):
            cuts.append(start)
    return list(itertools.starmap(slice, itertools.pairwise([*cuts, n]))), None
