"""Kernels for logits that exist already: one read forward, one read and one write backward."""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import LN2, LOG2E, finite, narrow, unsafe, with_entropy

GRADS_LAUNCH = {"BLOCK": 4096, "num_warps": 4}
_FORWARD = ["places", "targets", "scales", "shifts", "gaps", "others", "moments"]
_BACKWARD = ["places", "targets", "scales", "shifts", "constants", "linears", "at_targets"]


@triton.jit
def _read(row: tl.tensor, columns: tl.tensor, v: tl.tensor, step: tl.tensor) -> tl.tensor:
    return tl.load(row + columns.to(tl.int64) * step, columns < v, -float("inf")).to(tl.float32)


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
    moment = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, v, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = (_read(row, columns, v, step) - base) * scale
        odds = tl.where(columns != target, tl.exp2(x), 0.0)
        total += odds
        if ENTROPY:
            moment += odds * finite(x)
    return tl.sum(total), tl.sum(moment)


@triton.jit(do_not_specialize_on_alignment=_FORWARD)
def sums_kernel(
    logits: tl.tensor,
    places: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    gaps: tl.tensor,
    others: tl.tensor,
    moments: tl.tensor,
    v: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row. The shift is kept as a raw logit, so subtracting it is exact."""
    i = tl.program_id(0)
    row = logits + tl.load(places + i) * stride
    target = tl.load(targets + i)
    scale = tl.load(scales + i) * LOG2E
    at_target = tl.load(row + target * step).to(tl.float32)
    base = at_target
    total, moment = _sum_odds(row, target.to(tl.int32), scale, base, v, step, ENTROPY, BLOCK)
    if unsafe(total):
        tops = tl.full((BLOCK,), -float("inf"), tl.float32)
        for start in range(0, v, BLOCK):
            tops = tl.maximum(tops, _read(row, start + tl.arange(0, BLOCK), v, step))
        base = tl.max(tops)
        total, moment = _sum_odds(row, target.to(tl.int32), scale, base, v, step, ENTROPY, BLOCK)
    tl.store(shifts + i, base)
    tl.store(gaps + i, (at_target - base) * tl.load(scales + i))
    tl.store(others + i, total)
    tl.store(moments + i, moment * LN2)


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
    """A row whose slopes are all 0 is not read."""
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
    tl.store(pointers, narrow(grad, out.dtype.element_ty), columns < v)
