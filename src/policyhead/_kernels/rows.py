"""The per-row kernels around the matmul. Every sum has an order that depends on V and H alone."""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import LN2, narrow, unsafe, with_entropy
from policyhead._kernels.gathers import picked

FIRST_SUMS = tl.constexpr(0)
NEW_SHIFTS = tl.constexpr(1)
LAST_SUMS = tl.constexpr(2)
_SUMS = ["shifts", "gaps", "others", "moments"]


@triton.jit(
    do_not_specialize=["n"],
    do_not_specialize_on_alignment=["targets", "shifts", "gaps", "slopes", "needs_mask"],
)
def target_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    shifts: tl.tensor,
    gaps: tl.tensor,
    slopes: tl.tensor,
    needs_mask: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tiles: tl.tensor,
    weight_stride: tl.tensor,
    cap: tl.tensor,
    ROUNDED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Make the target's logit the row's shift; note the tiles to mask and the cap's derivative."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = rows < n
    target = tl.load(targets + rows, real, 0)
    tl.store(needs_mask + rows // BM * tiles + target // BN, 1, real)
    tl.store(needs_mask + rows // BM * tiles + tiles - 1, 1, real)
    states = hidden + tl.minimum(rows, n - 1)[:, None] * k
    raw, slope = picked(states, weight, bias, target, real, k, weight_stride, cap, ROUNDED, BLOCK)
    if cap is not None:
        tl.store(slopes + rows, slope, real)
    tl.store(shifts + rows, raw, real)
    tl.store(gaps + rows, 0.0, real)


@triton.jit
def _fold(
    parts: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    n: tl.tensor,
    tiles: tl.tensor,
    MAXIMUM: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    neutral: tl.constexpr = -float("inf") if MAXIMUM else 0.0
    lanes = tl.full((TILES, ROWS), neutral, tl.float32)
    for start in range(0, tiles, TILES):
        tile = (start + tl.arange(0, TILES))[:, None]
        inside = (tile < tiles) & wanted[None, :]
        block = tl.load(parts + tile.to(tl.int64) * n + rows[None, :], inside, neutral)
        if MAXIMUM:
            lanes = tl.maximum(lanes, block)
        else:
            lanes += block
    if MAXIMUM:
        folded = tl.max(lanes, 0)
    else:
        folded = tl.sum(lanes, 0)
    return folded


@triton.jit(
    do_not_specialize=["n", "tiles"],
    do_not_specialize_on_alignment=[*_SUMS, "targets", "scales", "slopes"],
)
def fold_kernel(
    parts: tl.tensor,
    flags: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    gaps: tl.tensor,
    others: tl.tensor,
    moments: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    tiles: tl.tensor,
    out_stride: tl.tensor,
    STAGE: tl.constexpr,
    ENTROPY: tl.constexpr,
    BM: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Fold the tiles' partial results into each row's.

    FIRST_SUMS flags the row tiles that hold an unsafe sum. The later stages change only the unsafe
    rows, so a row's bits do not depend on its neighbours. LAST_SUMS also completes `out`.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = rows < n
    wanted = real
    if STAGE != FIRST_SUMS:
        earlier = tl.load(others + rows, real, 0.0)
        wanted = unsafe(earlier)
        tiles *= tl.load(flags)
    if STAGE == NEW_SHIFTS:
        top = _fold(parts, rows, wanted, n, tiles, True, ROWS, TILES)
        shift = tl.load(shifts + rows, real, 0.0)
        tl.debug_barrier()  # several threads hold each row, and one of them writes it
        tl.store(gaps + rows, (shift - top) * tl.load(scales + rows, real, 0.0), wanted)
        tl.store(shifts + rows, top, wanted)
    else:
        total = _fold(parts, rows, wanted, n, tiles, False, ROWS, TILES)
        moment = tl.zeros_like(total)
        if ENTROPY:
            second = parts + tiles.to(tl.int64) * n
            moment = _fold(second, rows, wanted, n, tiles, False, ROWS, TILES) * LN2
        tl.debug_barrier()
        tl.store(others + rows, total, wanted)
        tl.store(moments + rows, moment, wanted)
        if STAGE == FIRST_SUMS:
            if tl.max(unsafe(total).to(tl.int32)) != 0:
                tl.store(flags, 1)
                tl.store(flags + 1 + tl.program_id(0) * ROWS // BM, 1)
        elif out is not None:
            at_target = -tl.where(wanted, total, earlier)
            if slopes is not None:
                at_target *= tl.load(slopes + rows, real, 0.0)
            offsets = rows.to(tl.int64) * out_stride + tl.load(targets + rows, real, 0)
            tl.store(out + offsets, narrow(at_target, out.dtype.element_ty), real)


@triton.jit(do_not_specialize_on_alignment=["targets", "constants", "linears", "at_targets"])
def odds_to_grads_kernel(
    odds: tl.tensor,
    targets: tl.tensor,
    constants: tl.tensor,
    linears: tl.tensor,
    at_targets: tl.tensor,
    v: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Turn stored odds into the raw logits' gradient, in place."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = odds + row * stride + columns
    elsewhere = columns != tl.load(targets + row).to(tl.int32)
    value = tl.where(elsewhere, tl.load(pointers, columns < v, 1.0).to(tl.float32), 1.0)
    factor = tl.load(constants + row)
    if linears is not None:
        factor = with_entropy(factor, tl.load(linears + row), tl.log2(value))
    grad = tl.where(elsewhere, value * factor, tl.load(at_targets + row))
    tl.store(pointers, narrow(grad, odds.dtype.element_ty), columns < v)


@triton.jit(
    do_not_specialize=["n", "factor_stride"],
    do_not_specialize_on_alignment=["factors", "source_rows", "out_rows"],
)
def copy_rows_kernel(
    source: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    source_rows: tl.tensor,
    out_rows: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    source_stride: tl.tensor,
    source_step: tl.tensor,
    out_stride: tl.tensor,
    factor_stride: tl.tensor,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Gather, scale, cast and scatter rows in one pass."""
    blocks = tl.cdiv(width, BLOCK)
    rows = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
    real = rows < n
    inside = real[:, None] & (columns < width)
    read, written = rows, rows
    if source_rows is not None:
        read = tl.load(source_rows + rows, real, 0)
    if out_rows is not None:
        written = tl.load(out_rows + rows, real, 0)
    offsets = read[:, None] * source_stride + columns.to(tl.int64) * source_step
    value = tl.load(source + offsets, inside, 0.0).to(tl.float32)
    if factors is not None:
        value *= tl.load(factors + rows * factor_stride, real, 0.0)[:, None]
    pointers = out + written[:, None] * out_stride + columns
    if ADD:
        value += tl.load(pointers, inside, 0.0).to(tl.float32)
    tl.store(pointers, narrow(value, out.dtype.element_ty), inside)
