"""Kernels that weigh the columns of a gradient, and move the heavy ones to the front."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["factors"])
def mass_kernel(
    matrix: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    v: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mass = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, n, ROWS):
        rows = (first + tl.arange(0, ROWS))[:, None]
        inside = (rows < n) & (columns < v)[None, :]
        block = tl.load(matrix + rows.to(tl.int64) * stride + columns[None, :], inside, 0.0)
        values = block.to(tl.float32)
        if factors is not None:
            values *= tl.load(factors + rows, rows < n, 0.0)
        mass += tl.abs(values)
    tl.store(out + columns, tl.sum(mass, 0), columns < v)


@triton.jit(do_not_specialize=["n"])
def keep_kernel(
    matrix: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    rest: tl.tensor,
    n: tl.tensor,
    v: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """In place: no entry moves to the right, so each is read before its place is written."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts, real = matrix + rows[:, None] * stride, (rows < n)[:, None]
    dropped = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, tl.where(tl.load(count) < v, v, 0), BLOCK):
        columns = (first + tl.arange(0, BLOCK))[None, :]
        place = tl.load(places + columns, columns < v, -1)
        values = tl.load(starts + columns, real & (columns < v), 0.0)
        dropped += tl.where(place < 0, values.to(tl.float32), 0.0)
        tl.debug_barrier()
        tl.store(starts + place, values, real & (place >= 0))
    tl.store(rest + rows, tl.sum(dropped, 1), rows < n)
