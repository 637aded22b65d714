"""Takes the hidden states that are wanted out of a pass, on the device."""

from typing import Any

import torch
from torch import Tensor

from policyhead._backends import interface as backends
from policyhead._head.plan import limits_for
from policyhead._runtime import checks
from policyhead._runtime.operands import upload
from policyhead._runtime.torch_modes import first_order, working_on


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, rows: Tensor, backend: str) -> Tensor:
        ctx.rows, ctx.backend, ctx.height = rows, backend, len(matrix)
        return matrix.index_select(0, upload(rows, matrix.device))

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        device = grad.device
        starts = torch.bincount(ctx.rows + 1, minlength=ctx.height + 1).cumsum(0)
        order, starts = (upload(x, device) for x in (ctx.rows.argsort(stable=True), starts))
        name = backends.choose(ctx.backend, device, grad.dtype)
        # In fp32, the sum for a prompt with thousands of completions would drift.
        ones = grad.new_ones(len(grad), dtype=checks.float64_if_supported(device))
        out = grad.new_empty(ctx.height, grad.shape[1])
        with working_on(device):
            backends.create(name, limits_for(device).backend_bytes).sum_rows(
                grad, order, ones, starts, out
            )
        return out, None, None


def take_rows(states: Tensor, rows: Tensor, backend: str) -> Tensor:
    """`states[..., H]` at flat places that may repeat, as a prompt's last token does.

    Their gradients are summed in a fixed order and rounded once. Autograd would use 16-bit atomics.
    """
    matrix = states.flatten(0, -2)
    return _TakeRows.apply(matrix, rows, backend) if len(rows) else matrix[:0]
