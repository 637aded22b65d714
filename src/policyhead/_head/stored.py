"""From stored odds to gradients: the two backward matmuls, on the rows that need them."""

from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._backends.matmul import Selection, size, spans, within
from policyhead._head import softmax
from policyhead._head.job import Operands
from policyhead._head.softmax import Upstream
from policyhead._runtime.live import AsyncScalar
from policyhead._runtime.operands import SoftmaxStats


class Grads(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Block(NamedTuple):
    """The raw logits' gradient for some rows: `matrix` times one factor per row."""

    matrix: Tensor
    factors: Tensor | None
    rows: Selection


def new_grads(operands: Operands, weight_dtype: torch.dtype) -> Grads:
    """Zeros, but for the weight's real rows, which the caller writes. d bias is kept wide."""
    job, (hidden, weight, bias) = operands.job, operands.job.wanted
    d_weight = None
    if weight:
        d_weight = operands.weight.new_empty(operands.weight.shape, dtype=weight_dtype)
        d_weight[job.vocab :].zero_()
    # The ranks' parts of d hidden are added before they are rounded.
    dtype = operands.hidden.dtype if job.shard is None else job.scales.dtype
    return Grads(
        operands.hidden.new_zeros(operands.hidden.shape, dtype=dtype) if hidden else None,
        d_weight,
        operands.accumulators(len(operands.weight)).zero_() if bias else None,
    )


def zero_grads(operands: Operands) -> Grads:
    grads = new_grads(operands, operands.weight.dtype)
    if grads.weight is not None:
        grads.weight.zero_()
    return grads


class Activity:
    """Which of some rows carry a gradient. If it would not pay to ask, all are taken to."""

    def __init__(self, operands: Operands, upstream: Upstream, rows: slice) -> None:
        """`upstream` covers `rows` alone."""
        self._backend, self._rows, self._count = operands.backend, rows, None
        if size(rows) and operands.job.plan.skipping_pays(size(rows)):
            numbers, self._order, _ = self._backend.partition(upstream.active().contiguous())
            self._count = AsyncScalar(numbers[0])

    def _wait(self) -> int:
        """The matmuls' sizes depend on it."""
        return size(self._rows) if self._count is None else self._count.wait()

    def rows(self) -> Selection:
        count = self._wait()
        return self._rows if count == size(self._rows) else self._order[:count] + self._rows.start

    def compact(self, block: Block) -> Block | None:
        """Keep a block's active rows, by moving the last of them into the first gaps."""
        n, count = size(self._rows), self._wait()
        if count in (0, n):
            return block if count else None
        # A pair too many is harmless: it fills a gap past the end.
        pairs = min(count, n - count)
        gaps, movers = self._order[n - pairs :], self._order[count - pairs : count]
        self._backend.copy_rows(block.matrix, block.matrix, source_rows=movers, out_rows=gaps)
        order = torch.arange(n, device=gaps.device).index_copy_(0, gaps, movers)[:count]
        factors = None if block.factors is None else block.factors[order]
        return Block(block.matrix[:count], factors, order + self._rows.start)


def to_block(
    operands: Operands, odds: Tensor, rows: slice, sums: SoftmaxStats, upstream: Upstream
) -> Block:
    """Consume the odds of `rows`. `sums` and `upstream` cover those rows alone."""
    job = operands.job
    if upstream.logp_only:
        return Block(odds, softmax.row_factors(sums, job.scales[rows], upstream.logp), rows)
    slopes = softmax.slopes(sums, job.scales[rows], upstream)
    if job.cap is None:
        operands.backend.odds_to_grads(odds, job.targets[rows], slopes)
    else:  # the cap's derivative is mixed into what was stored, so the exponents are lost
        tokens = operands.rows(rows)
        operands.backend.raw_grads(tokens, operands.projection, sums.shift, slopes, odds)
    if upstream.entries is not None:
        upstream.entries.write(odds)
    return Block(odds, None, rows)


def jacobian(operands: Operands, odds: Tensor) -> Tensor:
    """d logp / d hidden, each row short of its factor. It need not wait for the objective."""
    out = operands.accumulators(len(odds), operands.width)
    operands.multiply(odds, operands.projection.weight, out)
    return out


def put_hidden_grad(
    operands: Operands, summed: Tensor, factors: Tensor | None, rows: Selection, out: Tensor
) -> None:
    positions = operands.job.live.index[rows]
    flat = out.view(-1, operands.width)
    operands.backend.copy_rows(summed, flat, factors=factors, out_rows=positions)


def hidden_grad(operands: Operands, block: Block, out: Tensor, step: int) -> None:
    for part in spans(size(block.rows), step):
        summed = operands.accumulators(size(part), operands.width)
        operands.multiply(block.matrix[part], operands.projection.weight, summed)
        factors = None if block.factors is None else block.factors[part]
        put_hidden_grad(operands, summed, factors, within(block.rows, part), out)
        del summed


def weight_operand(operands: Operands, block: Block) -> Tensor:
    """What the block's transpose is multiplied by to give d weight."""
    return operands.scaled_hidden(block.rows, block.factors, block.matrix.dtype)


def add_bias_grad(operands: Operands, block: Block, out: Tensor) -> None:
    matrix, factors, _ = block
    column = matrix.new_ones(len(matrix)) if factors is None else factors.to(matrix.dtype)
    operands.multiply(matrix.T, column[:, None], out[:, None], add=True)
