"""Kernels for logits that exist already: one read forward, one read and one write backward."""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import LN2, LOG2E, finite, round_to, unsafe, with_entropy

GRADS_LAUNCH = {"BLOCK": 4096, "num_warps": 4}
_FORWARD = ["places", "targets", "scales", "shifts", "exponents", "odds_sums", "weighted_sums"]
_BACKWARD = ["places", "targets", "scales", "shifts", "constants", "linears", "at_targets"]


@triton.jit
def _read(row: tl.tensor, columns: tl.tensor, v: tl.tensor, step: tl.tensor) -> tl.tensor:
    return tl.load(row + columns.to(tl.int64) * step, columns < v, -float("inf")).to(tl.float32)


@triton.jit
def block_odds(
    row: tl.tensor,
    columns: tl.tensor,
    v: tl.tensor,
    step: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The exponents and the odds against the logit `base`."""
    x = (_read(row, columns, v, step) - base) * scale
    return x, tl.exp2(x)


@triton.jit
def _sum_odds(
    row: tl.tensor,
    target: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    v: tl.tensor,
    step: tl.tensor,
    ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    total = tl.zeros((BLOCK,), tl.float32)
    weighted = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, v, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x, odds = block_odds(row, columns, v, step, base, scale)
        odds = tl.where(columns != target, odds, 0.0)
        total += odds
        if ENTROPY:
            weighted += odds * finite(x)
    return tl.sum(total), tl.sum(weighted)


@triton.jit
def store_sums(
    row: tl.tensor,
    target: tl.tensor,
    scale: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    stats: tl.tuple,
    v: tl.tensor,
    step: tl.tensor,
    ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row's `SoftmaxStats`, from its sums against the target. If those overflow, it sums again.

    The shift is kept as a raw logit, so subtracting it is exact.
    """
    at_target = tl.load(row + target * step).to(tl.float32)
    base = at_target
    if unsafe(total):
        tops = tl.full((BLOCK,), -float("inf"), tl.float32)
        for start in range(0, v, BLOCK):
            tops = tl.maximum(tops, _read(row, start + tl.arange(0, BLOCK), v, step))
        base = tl.max(tops)
        total, weighted = _sum_odds(
            row, target.to(tl.int32), scale * LOG2E, base, v, step, ENTROPY, BLOCK
        )
    tl.store(stats[0], base)
    tl.store(stats[1], (at_target - base) * scale)
    tl.store(stats[2], total)
    tl.store(stats[3], weighted * LN2)


@triton.jit(do_not_specialize_on_alignment=_FORWARD)
def sums_kernel(
    logits: tl.tensor,
    places: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    exponents: tl.tensor,
    odds_sums: tl.tensor,
    weighted_sums: tl.tensor,
    v: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row."""
    i = tl.program_id(0)
    row, target, scale = (
        logits + tl.load(places + i) * stride,
        tl.load(targets + i),
        tl.load(scales + i),
    )
    base = tl.load(row + target * step).to(tl.float32)
    total, weighted = _sum_odds(
        row, target.to(tl.int32), scale * LOG2E, base, v, step, ENTROPY, BLOCK
    )
    stats = shifts + i, exponents + i, odds_sums + i, weighted_sums + i
    store_sums(row, target, scale, total, weighted, stats, v, step, ENTROPY, BLOCK)


@triton.jit
def block_grads(
    row: tl.tensor,
    columns: tl.tensor,
    v: tl.tensor,
    step: tl.tensor,
    target: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    factor: tl.tensor,
    linear: tl.tensor,
    at_target: tl.tensor,
) -> tl.tensor:
    """A row whose coefficients are all 0 is not read."""
    grad = tl.zeros(columns.shape, tl.float32)
    active = (factor != 0) | (at_target != 0)
    if linear is not None:
        active |= linear != 0
    if active:
        x = (_read(row, columns, v, step) - shift) * (scale * LOG2E)
        odds = tl.exp2(x)
        if linear is not None:
            odds *= with_entropy(factor, linear, x)
        else:
            odds *= factor
        grad = tl.where(columns != target.to(tl.int32), odds, at_target)
    return grad


@triton.jit(do_not_specialize_on_alignment=[*_BACKWARD, "slots", "out_rows"])
def grads_kernel(
    logits: tl.tensor,
    places: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    constants: tl.tensor,
    linears: tl.tensor,
    at_targets: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    out_rows: tl.tensor,
    v: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    out_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write row `out_rows[p]` from live row `slots[p]`, or zeros if that is -1."""
    blocks = tl.cdiv(v, BLOCK)
    position = tl.program_id(0) // blocks
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + position)
    live, i = slot >= 0, tl.maximum(slot, 0)
    linear = None
    if linears is not None:
        linear = tl.load(linears + i, live, 0.0)
    grad = block_grads(
        logits + tl.load(places + i) * stride, columns, v, step, tl.load(targets + i),
        tl.load(scales + i), tl.load(shifts + i), tl.load(constants + i, live, 0.0), linear,
        tl.load(at_targets + i, live, 0.0),
    )  # fmt: skip
    pointers = out + tl.load(out_rows + position) * out_stride + columns
    tl.store(pointers, round_to(grad, out.dtype.element_ty), columns < v)


_SIZES = ["n", "length", "ids_stride", "ids_step", "mask_stride", "mask_step"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["ids", "mask"])
def completions_kernel(
    logits: tl.tensor,
    ids: tl.tensor,
    mask: tl.tensor,
    integers: tl.tensor,
    floats: tl.tensor,
    scale: tl.tensor,
    v: tl.tensor,
    n: tl.tensor,
    length: tl.tensor,
    ids_stride: tl.tensor,
    ids_step: tl.tensor,
    mask_stride: tl.tensor,
    mask_step: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64)
    row, column = i // (length + 1), i % (length + 1)
    live = column < length
    target = tl.load(ids + row * ids_stride + column * ids_step, live, 0).to(tl.int64)
    valid = (target >= 0) & (target < v)
    if mask is not None:
        flag = tl.load(mask + row * mask_stride + column * mask_step, live, 0).to(tl.float32)
        live, valid = flag != 0, valid & (flag == 1)
    targets = integers + n
    shifts, exponents, odds_sums, weighted_sums = (
        floats + n,
        floats + 2 * n,
        floats + 3 * n,
        floats + 4 * n,
    )
    tl.store(integers + i, i)
    tl.store(targets + i, target)
    tl.store(floats + i, scale)
    tl.store(floats + 5 * n + i, live.to(tl.float32))
    if live & valid:
        tl.debug_barrier()  # every thread reads what one has just stored
        sums_kernel(
            logits,
            integers,
            targets,
            floats,
            shifts,
            exponents,
            odds_sums,
            weighted_sums,
            v,
            v,
            1,
            False,
            BLOCK,
        )
    else:
        tl.store(shifts + i, 0.0)
        tl.store(exponents + i, tl.where(live, float("nan"), 0.0))
        tl.store(odds_sums + i, 0.0)
        tl.store(weighted_sums + i, 0.0)


@triton.jit(
    do_not_specialize=["n", "length", "padded", "upstream_stride", "upstream_step"],
    do_not_specialize_on_alignment=["upstream"],
)
def completion_grads_kernel(
    logits: tl.tensor,
    integers: tl.tensor,
    floats: tl.tensor,
    coefs: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    v: tl.tensor,
    n: tl.tensor,
    length: tl.tensor,
    padded: tl.tensor,
    upstream_stride: tl.tensor,
    upstream_step: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(v, BLOCK)
    position = tl.program_id(0) // blocks
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    i, row = position.to(tl.int64), (position // (length + 1)).to(tl.int64)
    column = i - row * (length + 1)
    live = tl.load(floats + 5 * n + i) != 0
    weight = tl.load(upstream + row * upstream_stride + column * upstream_step, live, 0.0)
    pair = coefs + 2 * (row * padded + column)
    grad = block_grads(
        logits + i * v, columns, v, 1, tl.load(integers + n + i), tl.load(floats + i),
        tl.load(floats + n + i), tl.load(pair, live, 0.0) * weight, None,
        tl.load(pair + 1, live, 0.0) * weight,
    )  # fmt: skip
    tl.store(out + i * v + columns, round_to(grad, out.dtype.element_ty), columns < v)
