"""`ratio_clip_aggregate` in three launches: block sums, their ordered total, and the backward."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from policyhead._kernels.elementwise import round_to
from policyhead._kernels.tuning import cdiv, launch
from policyhead._runtime.torch_modes import first_order

_BLOCK = 4096


@triton.jit
def _read(
    matrix: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """This program's elements, in row-major order. The strides are None if it is contiguous."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    lanes = tl.arange(0, BLOCK)
    offsets = start + lanes
    if row_stride is not None:
        along = (start % width).to(tl.int32) + lanes  # keeps the division per element in 32 bits
        offsets = (start // width + along // width) * row_stride
        offsets += (along % width).to(tl.int64) * column_stride
    return tl.load(matrix + offsets, start + lanes < n, 0)


@triton.jit(do_not_specialize=["width"])
def block_kernel(
    ratio: tl.tensor, ratio_rows: tl.tensor, ratio_columns: tl.tensor,
    advantages: tl.tensor, advantage_rows: tl.tensor, advantage_columns: tl.tensor,
    mask: tl.tensor, mask_rows: tl.tensor, mask_columns: tl.tensor,
    penalty: tl.tensor, penalty_rows: tl.tensor, penalty_columns: tl.tensor,
    n: tl.tensor, width: tl.tensor, low: tl.tensor, high: tl.tensor, coef: tl.tensor,
    parts: tl.tensor, divisor: tl.tensor,
    total_grad: tl.tensor, policy_grad: tl.tensor, mean_grad: tl.tensor,
    ratio_grad: tl.tensor, penalty_grad: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """With `parts`, the forward: a block's four sums. Without, the backward."""
    live = _read(mask, mask_rows, mask_columns, n, width, BLOCK) != 0
    r = _read(ratio, ratio_rows, ratio_columns, n, width, BLOCK).to(tl.float32)
    a = _read(advantages, advantage_rows, advantage_columns, n, width, BLOCK).to(tl.float32)
    clipped = tl.where(a < 0, r < low, r > high)
    if parts is not None:
        policy = -a * tl.where(clipped, tl.where(a < 0, low, high), r)
        terms = tl.zeros_like(policy)
        if penalty is not None:
            terms = _read(penalty, penalty_rows, penalty_columns, n, width, BLOCK).to(tl.float32)
        slot = parts + 4 * tl.program_id(0)
        tl.store(slot, tl.sum(tl.where(live, policy, 0.0)))
        tl.store(slot + 1, tl.sum(tl.where(live, terms, 0.0)))
        tl.store(slot + 2, tl.sum((live & ((r < low) | (r > high))).to(tl.float32)))
        tl.store(slot + 3, tl.sum(live.to(tl.float32)))
    else:
        on_policy, on_penalty = 0.0, 0.0
        if total_grad is not None:
            on_policy += tl.load(total_grad)
            on_penalty += coef * tl.load(total_grad)
        if policy_grad is not None:
            on_policy += tl.load(policy_grad)
        if mean_grad is not None:
            on_penalty += tl.load(mean_grad)
        offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        if ratio_grad is not None:
            grad = tl.where(live & ~clipped, -a * (on_policy / tl.load(divisor)), 0.0)
            tl.store(ratio_grad + offsets, round_to(grad, ratio_grad.dtype.element_ty), offsets < n)
        if penalty_grad is not None:
            grad = tl.where(live, on_penalty / tl.load(divisor), 0.0)
            grad = round_to(grad, penalty_grad.dtype.element_ty)
            tl.store(penalty_grad + offsets, grad, offsets < n)


@triton.jit(do_not_specialize=["blocks"])
def total_kernel(
    parts: tl.tensor, blocks: tl.tensor, coef: tl.tensor, given: tl.tensor, constant: tl.tensor,
    total: tl.tensor, policy: tl.tensor, mean: tl.tensor, fraction: tl.tensor, divisor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program. The denominator is `given` in memory, a `constant`, or else the live count."""
    kinds = tl.arange(0, 4)
    lanes = tl.zeros((BLOCK, 4), tl.float64)
    for start in range(0, blocks, BLOCK):
        rows = (start + tl.arange(0, BLOCK))[:, None]
        lanes += tl.load(parts + 4 * rows + kinds, rows < blocks, 0.0).to(tl.float64)
    sums = tl.sum(lanes, 0)
    count = tl.sum(tl.where(kinds == 3, sums, 0.0))
    by = count
    if given is not None:
        by = tl.load(given).to(tl.float64)
    elif constant is not None:
        by = tl.cast(constant, tl.float64)
    by = tl.where(count == 0, 1.0, by)
    means = (sums / by).to(tl.float32)
    policy_mean = tl.sum(tl.where(kinds == 0, means, 0.0))
    penalty_mean = tl.sum(tl.where(kinds == 1, means, 0.0))
    tl.store(total, policy_mean + tl.where(coef == 0, 0.0, coef * penalty_mean))
    tl.store(policy, policy_mean)
    tl.store(mean, penalty_mean)
    tl.store(fraction, tl.sum(tl.where(kinds == 2, means, 0.0)))
    tl.store(divisor, by.to(tl.float32))


class Settings(NamedTuple):
    low: float
    high: float
    coef: float


def _launch(
    matrices: tuple[Tensor | None, ...], settings: Settings, *outputs: Tensor | None
) -> None:
    arguments: list[Any] = []
    for matrix in matrices:
        strides = (None, None) if matrix is None or matrix.is_contiguous() else matrix.stride()
        arguments += [matrix, *strides]
    n, width = arguments[0].numel(), arguments[0].shape[1]
    launch(block_kernel, (cdiv(n, _BLOCK),))(
        *arguments, n, width, *settings, *outputs, BLOCK=_BLOCK, num_warps=8
    )


class Aggregate(torch.autograd.Function):
    """Takes four matrices of one non-empty shape, with any strides."""

    @staticmethod
    def forward(
        ctx: Any,
        ratio: Tensor,
        advantages: Tensor,
        mask: Tensor,
        penalty: Tensor | None,
        denominator: Tensor | float | None,
        settings: Settings,
    ) -> tuple[Tensor, ...]:
        blocks = cdiv(ratio.numel(), _BLOCK)
        parts = ratio.new_empty(blocks, 4, dtype=torch.float32)
        *results, divisor = (parts.new_empty(()) for _ in range(5))
        _launch((ratio, advantages, mask, penalty), settings, parts, *[None] * 6)
        by = (denominator, None) if isinstance(denominator, Tensor) else (None, denominator)
        launch(total_kernel, (1,))(parts, blocks, settings.coef, *by, *results, divisor, BLOCK=256)
        ctx.settings = settings
        ctx.save_for_backward(ratio, advantages, mask, penalty, divisor)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(results[-1])
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        ratio, advantages, mask, penalty, divisor = ctx.saved_tensors
        ratio_grad = ratio.new_empty(ratio.shape) if ctx.needs_input_grad[0] else None
        penalty_grad = penalty.new_empty(ratio.shape) if ctx.needs_input_grad[3] else None
        outputs = (None, divisor, *upstream[:3], ratio_grad, penalty_grad)
        with torch.cuda.device_of(ratio):
            _launch((ratio, advantages, mask, None), ctx.settings, *outputs)
        return ratio_grad, None, None, penalty_grad, None, None
