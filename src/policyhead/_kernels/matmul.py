"""The matmul whose fp32 accumulators become odds, maxima or gradients, never stored logits.

Its epilogue, which is what becomes of a tile of accumulators, also serves `matmul_hopper.py`.
"""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import (
    INTERPRETED,
    LOG2E,
    capped,
    finite,
    round_to,
    with_entropy,
)

ODDS = tl.constexpr(0)
MAXIMA = tl.constexpr(1)
GRADS = tl.constexpr(2)

# Slices of per-row vectors start anywhere, and their alignment must not cost a compilation.
UNALIGNED = [
    "targets", "scales", "shifts", "constants", "linears", "at_targets", "needs_mask", "partials",
]  # fmt: skip
_LEFT_OUT = tl.constexpr(-1e20)  # a logit with odds of 0; finite, so that 0 times it is 0


@triton.jit
def tile_coords(
    tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Walk GROUP row tiles across the vocabulary together, so that they stay in L2."""
    first = tile // (GROUP * tiles_n) * GROUP
    size = tl.minimum(tiles_m - first, GROUP)
    within = tile % (GROUP * tiles_n)
    return first + within % size, within // size


@triton.jit
def load_rows(
    rows: tl.tensor,
    n: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    constants: tl.tensor,
    linears: tl.tensor,
    at_targets: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Each row's numbers, as columns. Called before the matmul, which hides the loads."""
    rows = tl.minimum(rows, n - 1)
    scale = tl.load(scales + rows)[:, None]
    constant, linear, at_target = scale, scale, scale  # stand-ins, never read
    if constants is not None:
        constant = tl.load(constants + rows)[:, None]
        at_target = tl.load(at_targets + rows)[:, None]
    if linears is not None:
        linear = tl.load(linears + rows)[:, None]
    target = tl.load(targets + rows).to(tl.int32)[:, None]
    return target, scale, tl.load(shifts + rows)[:, None], constant, linear, at_target


@triton.jit
def apply_epilogue(
    raw: tl.tensor,
    per_row: tl.tuple,
    columns: tl.tensor,
    v: tl.tensor,
    masked: tl.tensor,
    bias: tl.tensor,
    cap: tl.tensor,
    EPILOGUE: tl.constexpr,
    ENTROPY: tl.constexpr,
    ROUNDED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile to store, and two numbers per row. The compiler drops whichever is not used.

    ODDS gives the odds, their sum and their weighted sum. MAXIMA gives the largest logit as its
    first number. GRADS gives the raw logits' gradient. `masked` is 1 if the tile may hold a target
    or the vocabulary's end, else 0.
    """
    target, scale, shift, constant, linear, at_target = per_row
    scale *= LOG2E
    if bias is not None:
        raw += tl.load(bias + tl.minimum(columns, v - 1)).to(tl.float32)[None, :]
    if ROUNDED:
        raw = round_to(raw, DTYPE).to(tl.float32)
    if cap is not None:
        raw, cap_grad = capped(raw, cap)
    if EPILOGUE != GRADS:
        # Masking every tile would cost as much as all the rest of the epilogue. This loop runs
        # once or not at all: an `if` would be compiled to a select, and a mask that did not
        # depend on `zero` would be hoisted out.
        for zero in range(masked):
            counts = (columns[None, :] != target + zero) & (columns[None, :] < v - zero)
            raw = tl.where(counts, raw, _LEFT_OUT)
    x = tl.fma(raw, scale, -(shift * scale))  # explicit, so that every variant rounds alike
    result = tl.exp2(x)
    if EPILOGUE == MAXIMA:
        first = tl.max(raw, 1)
    else:
        first = tl.sum(result, 1)
    second = first
    if EPILOGUE == GRADS:
        if ENTROPY:
            constant = with_entropy(constant, linear, x)
        result = tl.where(columns[None, :] != target, result * constant, at_target)
    elif ENTROPY:
        if bias is not None:
            x = finite(x)
        second = tl.sum(result * x, 1)
    if cap is not None:
        result *= cap_grad
    return round_to(result, DTYPE), first, second


@triton.jit
def store_partials(
    partials: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    j: tl.tensor,
    tiles_n: tl.tensor,
    ENTROPY: tl.constexpr,
) -> None:
    """`partials` is [1 + ENTROPY, column tiles, n]."""
    tl.store(partials + j.to(tl.int64) * n + rows, first, rows < n)
    if ENTROPY:
        tl.store(partials + (tiles_n + j).to(tl.int64) * n + rows, second, rows < n)


@triton.jit
def _load(
    source: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        block = source.load([first_row, first_column])
    else:
        rows = (first_row + tl.arange(0, ROWS))[:, None]
        columns = (first_column + tl.arange(0, COLUMNS))[None, :]
        inside = (rows < height) & (columns < width)
        block = tl.load(source + rows.to(tl.int64) * stride + columns, inside, 0.0)
    if INTERPRETED:
        block = block.to(tl.float32)  # its bf16 dot is wrong
    return block


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=UNALIGNED)
def tile_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    constants: tl.tensor,
    linears: tl.tensor,
    at_targets: tl.tensor,
    overflows: tl.tensor,
    needs_mask: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    v: tl.tensor,
    k: tl.tensor,
    weight_stride: tl.tensor,
    out_stride: tl.tensor,
    cap: tl.tensor,
    EPILOGUE: tl.constexpr,
    ENTROPY: tl.constexpr,
    ROUNDED: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """One matmul, then `apply_epilogue`. A pointer that the epilogue does not use is None.

    `needs_mask` is [row tiles, column tiles]. With `overflows`, only the row tiles whose
    `overflows[1 + tile]` is set run; `overflows[0]` says if any is.
    """
    tl.assume(k > 0)
    tiles_m = tl.cdiv(n, BM)
    tiles_n = tl.cdiv(v, BN)
    tiles = tiles_m * tiles_n
    if overflows is not None:
        tiles *= tl.load(overflows)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        m, j = tile_coords(tile, tiles_m, tiles_n, GROUP)
        wanted = True
        if overflows is not None:
            wanted = tl.load(overflows + 1 + m) != 0
        if wanted:
            rows = m * BM + tl.arange(0, BM)
            per_row = load_rows(rows, n, targets, scales, shifts, constants, linears, at_targets)
            masked = 1
            if needs_mask is not None:
                masked = tl.load(needs_mask + m * tiles_n + j)

            raw = tl.zeros((BM, BN), tl.float32)
            for step in range(tl.cdiv(k, BK)):
                left = _load(hidden, m * BM, step * BK, n, k, k, BM, BK, TMA)
                right = _load(weight, j * BN, step * BK, v, k, weight_stride, BN, BK, TMA)
                raw = tl.dot(left, right.T, raw, input_precision=PRECISION)

            columns = j * BN + tl.arange(0, BN)
            result, first, second = apply_epilogue(
                raw, per_row, columns, v, masked, bias, cap, EPILOGUE, ENTROPY, ROUNDED, DTYPE
            )
            if partials is not None:
                store_partials(partials, first, second, rows, n, j, tiles_n, ENTROPY)
            if out is not None:
                if not TMA:
                    inside = (rows < n)[:, None] & (columns < v)[None, :]
                    tl.store(
                        out + rows.to(tl.int64)[:, None] * out_stride + columns, result, inside
                    )
                elif SPLIT:
                    # Half a tile at a time leaves shared memory for one more pipeline stage.
                    low, high = result.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
                    out.store([m * BM, j * BN], low)
                    out.store([m * BM, j * BN + BN // 2], high)
                else:
                    out.store([m * BM, j * BN], result)
