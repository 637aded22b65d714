"""Kernels that list, move and sum chosen rows, in a fixed order and with no atomics."""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import round_to
from policyhead._runtime import checks

_UNKNOWN_LOW, _UNKNOWN_HIGH = map(tl.constexpr, checks.UNKNOWN_LOGP)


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
    rounded = round_to(total.to(tl.float32), out.dtype.element_ty)
    tl.store(out + row * out_stride + columns, rounded, columns < width)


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
    tl.store(pointers, round_to(value, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["factors"])
def rescale_kernel(
    values: tl.tensor, factors: tl.tensor, rows: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Only the device knows whether the factor is 1. Then its few programs leave at once."""
    factor, n = tl.load(factors), rows.to(tl.int64) * width
    if factor != 1:
        for block in range(tl.program_id(0), tl.cdiv(n, BLOCK).to(tl.int32), tl.num_programs(0)):
            places = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            value = tl.load(values + places, places < n).to(tl.float32) * factor
            tl.store(values + places, round_to(value, values.dtype.element_ty), places < n)


@triton.jit(
    do_not_specialize=["n", "vocab", "value_rows"],
    do_not_specialize_on_alignment=["flags", "ids", "values"],
)
def partition_kernel(
    flags: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    n: tl.tensor,
    vocab: tl.tensor,
    value_rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Count, list and check a mask's tokens in one program, while the GPU has nothing else to do.

    `table` gets the fields of a `Partition`, one after another.
    """
    count = 0
    faults = 0
    for start in range(0, n, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        flag = tl.load(flags + positions, positions < n, 0)
        on = flag != 0
        before = count + tl.cumsum(on.to(tl.int32)) - on.to(tl.int32)
        place = tl.where(on, before, n - 1 - (positions - before))
        tl.store(table + 2 + place, positions, positions < n)
        if ids is not None:
            chosen = tl.load(ids + positions, on, 0).to(tl.int64)
            tl.store(table + 2 + n + before, chosen, on)
            wrong = (chosen < 0) | (chosen >= vocab) | (flag.to(tl.float64) != 1)
            if values is not None:
                for row in range(value_rows):
                    value = tl.load(values + row * n + positions, on, 0)
                    wrong |= (value >= _UNKNOWN_LOW) & (value <= _UNKNOWN_HIGH)
                    wrong |= (value != value) | (tl.abs(value) == float("inf"))
            faults += tl.sum((on & wrong).to(tl.int32))
        count += tl.sum(on.to(tl.int32))
    tl.store(table, count)
    tl.store(table + 1, faults)
