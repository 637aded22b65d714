"""The matmul whose fp32 accumulators become odds, maxima or gradients, never stored logits."""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import INTERPRETED
from policyhead._kernels.epilogue import (
    UNALIGNED,
    apply_epilogue,
    load_rows,
    store_partials,
    tile_coords,
)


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
