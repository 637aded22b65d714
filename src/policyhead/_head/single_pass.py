"""The schedule for a loss that is known in the forward: per chunk, odds, loss and gradients."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from policyhead._backends.matmul import padded_empty, size
from policyhead._head import softmax, stored, thin
from policyhead._head.job import Job, Operands
from policyhead._head.softmax import Upstream
from policyhead._head.stored import Activity, Block, Grads
from policyhead._runtime.torch_modes import first_order, working_on

# Takes a chunk's rows, logp and entropy, and returns the loss's gradient for the last two.
Differentiate = Callable[[slice, Tensor, Tensor | None], Upstream]


def can_run(job: Job, hidden: Tensor) -> bool:
    """An fp16 d hidden would underflow before the loss scale arrives."""
    return job.plain and any(job.wanted) and job.stores_odds and hidden.dtype != torch.float16


def _add_chunk(
    operands: Operands, whole: Block, activity: Activity, grads: Grads, lead: int, start: int
) -> None:
    """The first `lead` rows of d weight use every token, while the host learns which to skip."""
    vocab, hidden, add = operands.job.vocab, None, start > 0
    if grads.bias is not None:
        stored.add_bias_grad(operands, whole, grads.bias[:vocab])
    if grads.weight is not None and lead:
        hidden = stored.weight_operand(operands, whole)
        operands.multiply(whole.matrix[:, :lead].T, hidden, grads.weight[:lead], add)
    thinned = thin.thin(operands, whole, start)
    block = activity.compact(thin.narrowed(whole, thinned))
    if block is None or thinned is not None:
        if grads.weight is not None and not add:
            grads.weight[lead:].zero_()
        if block is not None and thinned is not None:
            thin.add_grads(operands, block, thinned, grads, len(block.matrix))
        return
    if grads.weight is not None:
        if hidden is None or block is not whole:
            del hidden
            hidden = stored.weight_operand(operands, block)
        operands.multiply(block.matrix[:, lead:].T, hidden, grads.weight[lead:vocab], add)
        del hidden
    if grads.hidden is not None:
        stored.hidden_grad(operands, block, grads.hidden, len(block.matrix))


def _sweep(
    operands: Operands, chunks: list[slice], differentiate: Differentiate, logp_only: bool
) -> Grads:
    """The gradients, with d weight and d bias still in their accumulators."""
    job, height = operands.job, max(map(size, chunks))
    buffer = padded_empty(height, job.vocab, job.odds_dtype, operands.device)
    grads = Grads(None, None, None)
    for rows in chunks:
        odds = buffer[: size(rows)]
        sums = operands.backend.odds(operands.rows(rows), operands.projection, job.entropy, odds)
        jacobian = None
        if rows.start == 0 and logp_only and job.wanted.hidden and job.plan.outruns_host(height):
            jacobian = stored.jacobian(operands, odds)  # the host is not yet a chunk ahead
        if rows.start == 0:  # only now, when the GPU has work
            grads = stored.new_grads(operands, job.scales.dtype)
        upstream = differentiate(rows, *softmax.scores(sums, job.entropy))
        activity = Activity(operands, upstream, rows)
        block, left = stored.to_block(operands, odds, rows, sums, upstream), grads
        if jacobian is not None and left.hidden is not None and block.factors is not None:
            stored.put_hidden_grad(operands, jacobian, block.factors, rows, left.hidden)
            left = left._replace(hidden=None)
        del jacobian
        _add_chunk(operands, block, activity, left, job.plan.lead(height), rows.start)
    return grads


class SinglePass:
    """Computes the gradients at once, and hands them to autograd when it asks."""

    def __init__(self, job: Job, chunks: list[slice], logp_only: bool) -> None:
        """`logp_only` says that the entropy is not expected to get a gradient. It affects speed."""
        self.job = job
        self._sweep = functools.partial(_sweep, chunks=chunks, logp_only=logp_only)
        self._upstream: dict[int, Upstream] = {}
        self._grads: Grads | None = None

    def run(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, differentiate: Differentiate
    ) -> None:
        def recorded(rows: slice, logp: Tensor, entropy: Tensor | None) -> Upstream:
            self._upstream[rows.start] = differentiate(rows, logp, entropy)
            return self._upstream[rows.start]

        with torch.no_grad(), working_on(hidden.device):
            self._grads = self._sweep(
                Operands(self.job, hidden, weight, bias), differentiate=recorded
            )

    def attach(self, loss: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`loss`, on the graph of the three inputs."""
        return _Attach.apply(self, loss, hidden, weight, bias)

    def scaled(self, scale: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Grads:
        grads, self._grads = self._grads, None
        if grads is None:  # a second backward: the first gave its buffers away
            operands = Operands(self.job, hidden, weight, bias)
            grads = self._sweep(operands, differentiate=lambda rows, *_: self._upstream[rows.start])
        scale = scale.to(self.job.scales.dtype)
        d_hidden, d_weight, d_bias = grads
        if d_hidden is not None:
            flat = d_hidden.view(-1, d_hidden.shape[-1])
            self.job.backend.copy_rows(flat, flat, factors=scale)
        if d_weight is not None:
            summed = d_weight
            if summed.dtype != weight.dtype:
                d_weight = weight.new_empty(weight.shape)
            self.job.backend.copy_rows(summed, d_weight, factors=scale)
        return Grads(d_hidden, d_weight, None if d_bias is None else d_bias.mul_(scale))


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        work: SinglePass,
        loss: Tensor,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.work = work
        ctx.save_for_backward(hidden, weight, bias)
        return loss.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        with working_on(scale.device):
            return None, scale, *ctx.work.scaled(scale, *ctx.saved_tensors)
