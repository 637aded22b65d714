"""Runs the logits' kernels straight from `[B, T]` tensors, in one launch each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from policyhead._kernels.elementwise import narrow
from policyhead._kernels.logits import GRADS_LAUNCH, block_grads, sums_kernel
from policyhead._kernels.settings import cdiv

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
    shifts, gaps, others, moments = floats + n, floats + 2 * n, floats + 3 * n, floats + 4 * n
    tl.store(integers + i, i)
    tl.store(targets + i, target)
    tl.store(floats + i, scale)
    tl.store(floats + 5 * n + i, live.to(tl.float32))
    if live & valid:
        tl.debug_barrier()  # every thread reads what one has just stored
        sums_kernel(
            logits, integers, targets, floats, shifts, gaps, others, moments, v, v, 1, False, BLOCK
        )
    else:
        tl.store(shifts + i, 0.0)
        tl.store(gaps + i, tl.where(live, float("nan"), 0.0))
        tl.store(others + i, 0.0)
        tl.store(moments + i, 0.0)


@triton.jit(
    do_not_specialize=["n", "length", "padded", "upstream_stride", "upstream_step"],
    do_not_specialize_on_alignment=["upstream"],
)
def completion_grads_kernel(
    logits: tl.tensor,
    integers: tl.tensor,
    floats: tl.tensor,
    slopes: tl.tensor,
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
    pair = slopes + 2 * (row * padded + column)
    grad = block_grads(
        logits + i * v, columns, v, 1, tl.load(integers + n + i), tl.load(floats + i),
        tl.load(floats + n + i), tl.load(pair, live, 0.0) * weight, None,
        tl.load(pair + 1, live, 0.0) * weight,
    )  # fmt: skip
    tl.store(out + i * v + columns, narrow(grad, out.dtype.element_ty), columns < v)


def score_rows(
    logits: Tensor, ids: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Two tables, with a column for each position of the contiguous `logits`.

    The first holds places and targets, and the second scales, `SoftmaxStats`, and 1 where live.
    A masked position gets sums of 0. A live one with a wrong id or mask gets a gap of NaN.
    """
    rows, positions, vocab = logits.shape
    n = rows * positions
    integers = logits.new_empty(2, n, dtype=torch.int64)
    floats = logits.new_empty(6, rows, positions, dtype=torch.float32)
    completions_kernel[(n,)](
        logits, ids, mask, integers, floats, scale, vocab, n, positions - 1, *ids.stride(),
        *((0, 0) if mask is None else mask.stride()), BLOCK=4096, num_warps=8,
    )  # fmt: skip
    return integers, floats


def write_grads(
    logits: Tensor, tables: tuple[Tensor, Tensor], slopes: Tensor, upstream: Tensor, out: Tensor
) -> None:
    """`slopes` is `[B, at least T, 2]`: constant and target. `upstream`, a scalar or `[B, T]`,
    multiplies them.
    """
    rows, positions, vocab = logits.shape
    completion_grads_kernel[(rows * positions * cdiv(vocab, GRADS_LAUNCH["BLOCK"]),)](
        logits, *tables, slopes, upstream, out, vocab, rows * positions, positions - 1,
        slopes.shape[1], *(upstream.stride() or (0, 0)), **GRADS_LAUNCH,
    )  # fmt: skip
