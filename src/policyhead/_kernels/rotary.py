"""The rotary position embedding of a layer's queries and keys, in one read and one write.

With x1 and x2 the halves of a head's rotated features, the result is `x1 * cos1 - x2 * sin1` and
`x2 * cos2 + x1 * sin2`. That is linear, and its transpose has the same form, so one kernel serves
the forward and the backward.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from policyhead._kernels.elementwise import round_to
from policyhead._kernels.tuning import launch
from policyhead._runtime.torch_modes import first_order, working_on

_HEADS_AT_ONCE = tl.constexpr(8)


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    source_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    row: tl.tensor,
    token: tl.tensor,
    angles: tl.tuple,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cos1, cos2, sin1, sin2 = angles
    columns = tl.arange(0, BLOCK)[None, :]
    dtype: tl.constexpr = out.dtype.element_ty
    source += row * source_strides[0] + token * source_strides[2]
    out += row * out_strides[0] + token * out_strides[2]
    for first in range(0, HEADS, _HEADS_AT_ONCE):
        heads = first + tl.arange(0, _HEADS_AT_ONCE)[:, None].to(tl.int64)
        read = source + heads * source_strides[1] + columns
        write = out + heads * out_strides[1] + columns
        inside = (heads < HEADS) & (columns < HALF)
        x1, x2 = tl.load(read, inside).to(tl.float32), tl.load(read + HALF, inside).to(tl.float32)
        tl.store(write, round_to(x1 * cos1 - x2 * sin1, dtype), inside)
        tl.store(write + HALF, round_to(x2 * cos2 + x1 * sin2, dtype), inside)
        for start in tl.static_range(2 * HALF, WIDTH, BLOCK):  # the features that do not turn
            rest = (heads < HEADS) & (start + columns < WIDTH)
            kept = tl.load(read + start, rest).to(tl.float32)
            tl.store(write + start, round_to(kept, dtype), rest)


@triton.jit(do_not_specialize=["tokens"])
def rotary_kernel(
    query: tl.tensor,
    query_strides: tl.tuple,
    query_out: tl.tensor,
    query_out_strides: tl.tuple,
    key: tl.tensor,
    key_strides: tl.tuple,
    key_out: tl.tensor,
    key_out_strides: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_row_stride: tl.tensor,
    tokens: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """One program per token, for all its heads."""
    place, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    row, token = place // tokens, place % tokens
    at, inside = row * angle_row_stride + token * 2 * HALF + columns, columns < HALF
    cos1 = tl.load(cos + at, inside).to(tl.float32)
    cos2 = tl.load(cos + at + HALF, inside).to(tl.float32)
    sin1 = tl.load(sin + at, inside).to(tl.float32)
    sin2 = tl.load(sin + at + HALF, inside).to(tl.float32)
    if TRANSPOSED:
        sin1, sin2 = -sin2, -sin1
    _rotate_heads(
        query, query_strides, query_out, query_out_strides, row, token, (cos1, cos2, sin1, sin2),
        QUERY_HEADS, WIDTH, HALF, BLOCK,
    )  # fmt: skip
    _rotate_heads(
        key, key_strides, key_out, key_out_strides, row, token, (cos1, cos2, sin1, sin2),
        KEY_HEADS, WIDTH, HALF, BLOCK,
    )  # fmt: skip


def _rotate(
    query: Tensor, key: Tensor, angles: tuple[Tensor, Tensor], dtype: torch.dtype, transposed: bool
) -> tuple[Tensor, Tensor]:
    cos, sin = angles
    (rows, query_heads, tokens, width), half = query.shape, cos.shape[2] // 2
    # A model may view the results, so they are laid out as transformers' own would be.
    layout = torch.preserve_format if 2 * half == width else torch.contiguous_format
    operands: list[Any] = []
    for x in query, key:
        x = x if x.stride(3) == 1 else x.contiguous()
        out = torch.empty_like(x, dtype=dtype, memory_format=layout)
        operands += x, x.stride()[:3], out, out.stride()[:3]
    with working_on(query.device):
        launch(rotary_kernel, (rows * tokens,))(
            *operands, cos, sin, cos.stride(0) * (len(cos) > 1), tokens,
            QUERY_HEADS=query_heads, KEY_HEADS=key.shape[1], WIDTH=width, HALF=half,
            BLOCK=1 << (half - 1).bit_length(), TRANSPOSED=transposed,
        )  # fmt: skip
    return operands[2], operands[6]


class Rotary(torch.autograd.Function):
    """Queries and keys are `[rows, heads, tokens, width]`, in one dtype; the results have `dtype`.

    `cos` and `sin` are `[rows or 1, tokens, rotated width]`, and get no gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        # Not saved for autograd: all layers share them, so checkpointing would free nothing.
        ctx.angles, ctx.dtype = (cos.contiguous(), sin.contiguous()), query.dtype
        return _rotate(query, key, ctx.angles, dtype, transposed=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_query: Tensor, d_key: Tensor) -> tuple[Tensor | None, ...]:
        return *_rotate(d_query, d_key, ctx.angles, ctx.dtype, transposed=True), None, None, None
