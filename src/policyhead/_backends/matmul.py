"""Matrix helpers that make no large copy and no needless rounding."""

import functools
import math

import torch
from torch import Tensor

Selection = slice | Tensor  # of rows: a range, or their numbers


def spans(end: int, step: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + step, end)) for first in range(start, end, step)]


def size(rows: Selection) -> int:
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)


def within(rows: Selection, part: slice) -> Selection:
    """That part of a selection."""
    if isinstance(rows, slice):
        return slice(rows.start + part.start, rows.start + part.stop)
    return rows[part]


def dense_rows(tensor: Tensor) -> Tensor:
    """With a stride of 1 along its last axis, as kernels read it. It is copied only if need be."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def padded_width(width: int) -> int:
    """Row lengths that suit TMA and cuBLAS: whole cache lines if long, else 16 bytes."""
    unit = 64 if width >= 1024 else 8
    return -(-width // unit) * unit


def padded_empty(height: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The last row is padded too, because cuBLAS reads whole 16-byte words."""
    whole = torch.empty(height, padded_width(width), dtype=dtype, device=device)
    return whole if whole.shape[1] == width else whole[:, :width]


def as_rows(tensor: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix over `tensor`'s memory, and its row for each flat position of the leading axes.

    `reshape` would copy a view such as `logits[:, :-1]` whole.
    """
    width = tensor.shape[-1]
    if tensor.is_contiguous():
        return tensor.view(-1, width), positions
    axes = [(n, s) for n, s in zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True) if n > 1]
    unit = math.gcd(*(stride for _, stride in axes)) or width
    rows = torch.zeros_like(positions)
    for length, stride in reversed(axes):
        rows += positions % length * (stride // unit)
        positions = positions // length
    height = 1 + sum((length - 1) * (stride // unit) for length, stride in axes)
    return tensor.as_strided((height, width), (unit, tensor.stride(-1))), rows


@functools.cache
def sums_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a matmul of this 16-bit dtype can return its fp32 accumulators on this device."""
    if dtype.itemsize != 2 or device.type == "cpu":
        return False
    probe = torch.zeros(8, 8, dtype=dtype, device=device)
    try:
        torch.mm(probe, probe, out_dtype=torch.float32)
    except RuntimeError:
        return False
    return True


def _aligned_prefix(length: int) -> int:
    """Where a long 16-bit axis's unfinished 16-byte word starts, or 0."""
    return length // 8 * 8 if length > 128 and length % 8 else 0


def multiply(left: Tensor, right: Tensor, out: Tensor, spare_bytes: int, add: bool = False) -> None:
    """`out = left @ right`, or `+=`. Narrower operands are widened by the device or in pieces."""
    # cuBLAS is five times slower unless the contiguous axis is whole 16-byte words, so the last
    # few columns of an odd vocabulary get a matmul of their own.
    if left.dtype.itemsize == 2:
        height, depth = left.shape
        if left.stride(0) == 1 and (cut := _aligned_prefix(height)):
            multiply(left[:cut], right, out[:cut], spare_bytes, add)
            left, out = left[cut:], out[cut:]
        elif left.stride(1) == 1 and out.dtype != left.dtype and (cut := _aligned_prefix(depth)):
            multiply(left[:, :cut], right[:cut], out, spare_bytes, add)
            left, right, add = left[:, cut:], right[cut:], True
    same = left.dtype == right.dtype
    if same and left.dtype == out.dtype:
        torch.addmm(out, left, right, beta=int(add), out=out)
    elif same and out.dtype == torch.float32 and sums_in_fp32(out.device, left.dtype):
        if add:
            torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
        else:
            torch.mm(left, right, out_dtype=out.dtype, out=out)
    else:
        widened = len(left) * (left.dtype != out.dtype) + out.shape[1] * (right.dtype != out.dtype)
        for part in spans(len(right), max(1, spare_bytes // (widened * out.element_size()))):
            beta = int(add or part.start > 0)
            out.addmm_(left[:, part].to(out.dtype), right[part].to(out.dtype), beta=beta)
