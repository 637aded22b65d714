"""The matmul whose fp32 accumulators become odds, maxima or gradients, never stored logits."""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import (
    INTERPRETED,
    LOG2E,
    capped,
    finite,
    narrow,
    with_entropy,
)

ODDS = tl.constexpr(0)
MAXIMA = tl.constexpr(1)
GRADS = tl.constexpr(2)

_LEFT_OUT = tl.constexpr(-1e20)  # a logit with odds of 0; finite, so that 0 times it is 0
_PER_ROW = ["targets", "scales", "shifts", "constants", "linears", "at_targets", "parts"]


@triton.jit
def _place(
    tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Walk GROUP row tiles across the vocabulary together, so that they stay in L2."""
    first = tile // (GROUP * tiles_n) * GROUP
    size = tl.minimum(tiles_m - first, GROUP)
    within = tile % (GROUP * tiles_n)
    return first + within % size, within // size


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


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=[*_PER_ROW, "needs_mask"])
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
    flags: tl.tensor,
    needs_mask: tl.tensor,
    parts: tl.tensor,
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
    """One matmul, three epilogues. A pointer that an epilogue does not use is None.

    ODDS writes each tile's row sums to `parts` [2, tiles, n], and the odds to `out` if given.
    MAXIMA writes each tile's row maxima to `parts`. GRADS writes the raw logits' gradient to `out`.
    With `flags`, only row tiles whose `flags[1 + tile]` is set run; `flags[0]` says if any is.
    `needs_mask` [row tiles, column tiles] is 1 where a tile holds a target or the last column.
    """
    tl.assume(k > 0)
    tiles_m = tl.cdiv(n, BM)
    tiles_n = tl.cdiv(v, BN)
    tiles = tiles_m * tiles_n
    if flags is not None:
        tiles *= tl.load(flags)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        m, j = _place(tile, tiles_m, tiles_n, GROUP)
        wanted = True
        if flags is not None:
            wanted = tl.load(flags + 1 + m) != 0
        if wanted:
            rows = m * BM + tl.arange(0, BM)
            real = rows < n
            scale = tl.load(scales + rows, real, 0.0) * LOG2E
            shift = tl.load(shifts + rows, real, 0.0)
            target = tl.load(targets + rows, real, 0).to(tl.int32)
            if EPILOGUE != GRADS:
                masked = tl.load(needs_mask + m * tiles_n + j)

            raw = tl.zeros((BM, BN), tl.float32)
            for step in range(tl.cdiv(k, BK)):
                left = _load(hidden, m * BM, step * BK, n, k, k, BM, BK, TMA)
                right = _load(weight, j * BN, step * BK, v, k, weight_stride, BN, BK, TMA)
                raw = tl.dot(left, right.T, raw, input_precision=PRECISION)

            columns = j * BN + tl.arange(0, BN)
            in_vocabulary = columns < v
            if bias is not None:
                raw += tl.load(bias + columns, in_vocabulary, 0.0).to(tl.float32)[None, :]
            if ROUNDED:
                raw = narrow(raw, DTYPE).to(tl.float32)
            if cap is not None:
                raw, slope = capped(raw, cap)

            if EPILOGUE != GRADS:
                # Masking every tile would cost as much as all the rest of the epilogue.
                # This loop runs once or not at all. An `if` would be compiled to a select, and
                # a mask that did not depend on `zero` would be hoisted out and packed into bits.
                for zero in range(masked):
                    counts = (columns[None, :] != target[:, None] + zero) & (columns < v - zero)
                    raw = tl.where(counts, raw, _LEFT_OUT)

            slot = j.to(tl.int64) * n + rows
            if EPILOGUE == MAXIMA:
                tl.store(parts + slot, tl.max(raw, 1) * scale, real)
            else:
                # An explicit fma rounds alike in every compiled variant.
                x = tl.fma(raw, scale[:, None], -shift[:, None])
                result = tl.exp2(x)
                if EPILOGUE == ODDS:
                    total = tl.sum(result, 1)
                    if ENTROPY:
                        if bias is not None:
                            x = finite(x)
                        moments = parts + tl.cast(tiles_n, tl.int64) * n
                        tl.store(moments + slot, tl.sum(result * x, 1), real)
                    tl.store(parts + slot, total, real)
                else:
                    factor = tl.load(constants + rows, real, 0.0)[:, None]
                    if linears is not None:
                        linear = tl.load(linears + rows, real, 0.0)[:, None]
                        factor = with_entropy(factor, linear, x)
                    at_target = tl.load(at_targets + rows, real, 0.0)[:, None]
                    result = tl.where(
                        columns[None, :] != target[:, None], result * factor, at_target
                    )
                if out is not None:
                    if cap is not None:
                        result *= slope
                    stored = narrow(result, DTYPE)
                    if not TMA:
                        offsets = rows.to(tl.int64)[:, None] * out_stride + columns
                        tl.store(out + offsets, stored, real[:, None] & in_vocabulary[None, :])
                    elif SPLIT:
                        # Half a tile at a time leaves shared memory for one more pipeline stage.
                        low, high = stored.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
                        out.store([m * BM, j * BN], low)
                        out.store([m * BM, j * BN + BN // 2], high)
                    else:
                        out.store([m * BM, j * BN], stored)
