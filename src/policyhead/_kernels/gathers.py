"""Kernels that read a few chosen rows per token, in a fixed order and with no atomics."""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import capped, narrow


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
        raw = narrow(raw, weight.dtype.element_ty).to(tl.float32)
    slope = raw
    if cap is not None:
        raw, slope = capped(raw, cap)
    return raw, slope


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["ids", "out", "slopes"])
def pick_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    slopes: tl.tensor,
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
    raw, slope = picked(
        hidden + row * k, weight, bias, chosen, chosen >= 0, k_read, weight_stride, cap, ROUNDED,
        BLOCK,
    )  # fmt: skip
    tl.store(out + offsets, raw, inside)
    if cap is not None:
        tl.store(slopes + offsets, slope, inside)


@triton.jit(
    do_not_specialize=["segments"],
    do_not_specialize_on_alignment=["index", "weights", "starts", "out_rows"],
)
def sum_rows_kernel(
    source: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    out_rows: tl.tensor,
    segments: tl.tensor,
    width: tl.tensor,
    source_stride: tl.tensor,
    source_step: tl.tensor,
    out_stride: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Programs that run together share their columns, which then stay in L2."""
    segment = tl.program_id(0) % segments
    columns = tl.program_id(0) // segments * BLOCK + tl.arange(0, BLOCK)
    end = tl.load(starts + segment + 1)
    total = tl.zeros((BLOCK,), weights.dtype.element_ty)
    for first in range(tl.load(starts + segment), end, TERMS):
        terms = first + tl.arange(0, TERMS)
        weight = tl.load(weights + terms, terms < end, 0.0)[:, None]
        rows = tl.load(index + terms, terms < end, 0).to(tl.int64)[:, None]
        offsets = rows * source_stride + columns.to(tl.int64)[None, :] * source_step
        values = tl.load(source + offsets, (weight != 0) & (columns < width)[None, :], 0.0)
        total += tl.sum(values.to(tl.float32) * weight, 0)
    row = segment.to(tl.int64)
    if out_rows is not None:
        row = tl.load(out_rows + segment)
    rounded = narrow(total.to(tl.float32), out.dtype.element_ty)
    tl.store(out + row * out_stride + columns, rounded, columns < width)
