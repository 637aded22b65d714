"""Runs the logits' forward kernel straight from `[B, T]` ids and mask, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from policyhead._kernels.logits import sums_kernel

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
    targets, slots = integers + n, integers + 2 * n
    shifts, gaps, others, moments = floats + n, floats + 2 * n, floats + 3 * n, floats + 4 * n
    tl.store(integers + i, i)
    tl.store(targets + i, target)
    tl.store(slots + i, tl.where(live & valid, i, -1))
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


def score_rows(
    logits: Tensor, ids: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Two tables, with a column for each position of the contiguous `logits`.

    The first holds places, targets and slots, and the second scales, the four `Sums`, and 1 where
    live. A masked position gets sums of 0. A live one with a wrong id or mask gets a gap of NaN.
    """
    rows, positions, vocab = logits.shape
    n = rows * positions
    integers = logits.new_empty(3, n, dtype=torch.int64)
    floats = logits.new_empty(6, rows, positions, dtype=torch.float32)
    completions_kernel[(n,)](
        logits, ids, mask, integers, floats, scale, vocab, n, positions - 1, *ids.stride(),
        *((0, 0) if mask is None else mask.stride()), BLOCK=4096, num_warps=8,
    )  # fmt: skip
    return integers, floats
