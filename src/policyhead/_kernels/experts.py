"""A mixture of experts' matmuls, for sampling. The host never learns how the tokens were routed."""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import dot, round_to


@triton.jit(do_not_specialize=["count"])
def route_kernel(
    chosen: tl.tensor,
    count: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each expert lists the choices that fell on it.

    Its list has room for all `count`, since in some models a token can choose an expert twice.
    """
    expert, size = tl.program_id(0), 0
    for first in range(0, count, BLOCK):
        places = first + tl.arange(0, BLOCK)
        is_mine = (tl.load(chosen + places, places < count, -1) == expert).to(tl.int32)
        ranks = size + tl.cumsum(is_mine) - 1
        tl.store(members + expert * count + ranks, places, is_mine > 0)
        size += tl.sum(is_mine)
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["count"])
def experts_kernel(
    states: tl.tensor,
    weight: tl.tensor,
    strides: tl.tuple,
    bias: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    CHOICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Row i of `out` is row `i // CHOICES` of `states`, through the expert of choice i.

    The host never learns how many tokens an expert got, and one with none reads no weight.
    `strides` are the weight's, as `[experts, outputs, inputs]`.
    """
    expert, columns = (
        tl.program_id(1).to(tl.int64),
        tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS),
    )
    size, in_columns = tl.load(sizes + expert), (columns < OUTPUTS)[None, :]
    own = weight + expert * strides[0] + columns[None, :] * strides[1]
    for first in range(0, size, ROWS):
        ranks = first + tl.arange(0, ROWS)
        real = (ranks < size)[:, None]
        rows = tl.load(members + expert * count + ranks, ranks < size, 0).to(tl.int64)[:, None]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for depth in range(0, INPUTS, DEPTH):
            inner = depth + tl.arange(0, DEPTH)
            at = rows // CHOICES * INPUTS + inner[None, :]
            x = tl.load(states + at, real & (inner < INPUTS)[None, :], 0.0)
            w = tl.load(
                own + inner[:, None] * strides[2], in_columns & (inner < INPUTS)[:, None], 0.0
            )
            if w.dtype != x.dtype:
                w = round_to(w.to(tl.float32), x.dtype)
            total = dot(x, w, total)
        if bias is not None:
            total += tl.load(bias + expert * OUTPUTS + columns[None, :], in_columns).to(tl.float32)
        at_out = rows * OUTPUTS + columns[None, :]
        tl.store(out + at_out, round_to(total, out.dtype.element_ty), real & in_columns)
