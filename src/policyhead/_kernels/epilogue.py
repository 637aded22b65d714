"""What becomes of a tile of fp32 accumulators. Both matmul kernels call these."""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import LOG2E, capped, finite, round_to, with_entropy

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
