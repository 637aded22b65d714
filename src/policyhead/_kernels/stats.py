"""The per-row kernels around the matmul. Every sum has an order that depends on V and H alone."""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import LN2, capped, round_to, unsafe, with_entropy

FIRST_SUMS = tl.constexpr(0)
NEW_SHIFTS = tl.constexpr(1)
LAST_SUMS = tl.constexpr(2)
_STATS = ["shifts", "exponents", "odds_sums", "weighted_sums"]


@triton.jit
def picked(
    states: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    real: tl.tensor,
    k: tl.tensor,
    weight_stride: tl.tensor,
    cap: tl.tensor,
    ROUNDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The logits at `ids`, before the scale, and the cap's derivative if there is a cap.

    `states` points at one hidden state, or is a column of pointers with one for each id.
    """
    products = tl.zeros((ids.shape[0], BLOCK), tl.float32)
    rows = weight + ids.to(tl.int64)[:, None] * weight_stride
    for start in range(0, k, BLOCK):
        columns = (start + tl.arange(0, BLOCK))[None, :]
        left = tl.load(states + columns, columns < k, 0.0).to(tl.float32)
        right = tl.load(rows + columns, real[:, None] & (columns < k), 0.0).to(tl.float32)
        products = tl.fma(tl.broadcast_to(left, right.shape), right, products)
    raw = tl.sum(products, 1)
    if bias is not None:
        raw += tl.load(bias + ids, real, 0.0).to(tl.float32)
    if ROUNDED:
        raw = round_to(raw, weight.dtype.element_ty).to(tl.float32)
    cap_grad = raw
    if cap is not None:
        raw, cap_grad = capped(raw, cap)
    return raw, cap_grad


@triton.jit(
    do_not_specialize=["width"], do_not_specialize_on_alignment=["ids", "out", "softcap_grads"]
)
def pick_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    softcap_grads: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    weight_stride: tl.tensor,
    cap: tl.tensor,
    ROUNDED: tl.constexpr,
    IDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for IDS of a row's `width` ids."""
    groups = tl.cdiv(width, IDS)
    row = (tl.program_id(0) // groups).to(tl.int64)
    columns = tl.program_id(0) % groups * IDS + tl.arange(0, IDS)
    offsets, inside = row * width + columns, columns < width
    chosen = tl.load(ids + offsets, inside, -1)
    k_read = k * (tl.max(chosen) >= 0)
    raw, cap_grad = picked(
        hidden + row * k, weight, bias, chosen, chosen >= 0, k_read, weight_stride, cap, ROUNDED,
        BLOCK,
    )  # fmt: skip
    tl.store(out + offsets, raw, inside)
    if cap is not None:
        tl.store(softcap_grads + offsets, cap_grad, inside)


@triton.jit(
    do_not_specialize=["n"],
    do_not_specialize_on_alignment=[
        "targets",
        "shifts",
        "exponents",
        "softcap_grads",
        "needs_mask",
    ],
)
def target_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    shifts: tl.tensor,
    exponents: tl.tensor,
    softcap_grads: tl.tensor,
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
    raw, cap_grad = picked(
        states, weight, bias, target, real, k, weight_stride, cap, ROUNDED, BLOCK
    )
    if cap is not None:
        tl.store(softcap_grads + rows, cap_grad, real)
    tl.store(shifts + rows, raw, real)
    tl.store(exponents + rows, 0.0, real)


@triton.jit
def _fold(
    partials: tl.tensor,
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
        block = tl.load(partials + tile.to(tl.int64) * n + rows[None, :], inside, neutral)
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
    do_not_specialize_on_alignment=[*_STATS, "targets", "scales", "softcap_grads"],
)
def fold_kernel(
    partials: tl.tensor,
    overflows: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    exponents: tl.tensor,
    odds_sums: tl.tensor,
    weighted_sums: tl.tensor,
    softcap_grads: tl.tensor,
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
        earlier = tl.load(odds_sums + rows, real, 0.0)
        wanted = unsafe(earlier)
        tiles *= tl.load(overflows)
    if STAGE == NEW_SHIFTS:
        top = _fold(partials, rows, wanted, n, tiles, True, ROWS, TILES)
        shift = tl.load(shifts + rows, real, 0.0)
        tl.debug_barrier()  # several threads hold each row, and one of them writes it
        tl.store(exponents + rows, (shift - top) * tl.load(scales + rows, real, 0.0), wanted)
        tl.store(shifts + rows, top, wanted)
    else:
        total = _fold(partials, rows, wanted, n, tiles, False, ROWS, TILES)
        weighted = tl.zeros_like(total)
        if ENTROPY:
            second = partials + tiles.to(tl.int64) * n
            weighted = _fold(second, rows, wanted, n, tiles, False, ROWS, TILES) * LN2
        tl.debug_barrier()
        tl.store(odds_sums + rows, total, wanted)
        tl.store(weighted_sums + rows, weighted, wanted)
        if STAGE == FIRST_SUMS:
            if tl.max(unsafe(total).to(tl.int32)) != 0:
                tl.store(overflows, 1)
                tl.store(overflows + 1 + tl.program_id(0) * ROWS // BM, 1)
        elif out is not None:
            at_target = -tl.where(wanted, total, earlier)
            if softcap_grads is not None:
                at_target *= tl.load(softcap_grads + rows, real, 0.0)
            offsets = rows.to(tl.int64) * out_stride + tl.load(targets + rows, real, 0)
            tl.store(out + offsets, round_to(at_target, out.dtype.element_ty), real)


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
    tl.store(pointers, round_to(grad, odds.dtype.element_ty), columns < v)
