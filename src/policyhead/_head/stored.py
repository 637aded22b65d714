"""From stored odds to gradients: the two backward matmuls, on the rows that need them."""

from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._head import softmax
from policyhead._head.job import Operands
from policyhead._head.matrices import Selection, size, spans, within
from policyhead._head.softmax import Upstream
from policyhead._operands import Sums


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
    return Grads(
        operands.hidden.new_zeros(operands.hidden.shape) if hidden else None,
        d_weight,
        operands.accumulators(len(operands.weight)).zero_() if bias else None,
    )


def find_active(operands: Operands, upstream: Upstream) -> Tensor | None:
    """Which rows carry a gradient, on the host; None if all do or it would not pay to ask."""
    if not operands.job.plan.skipping_pays(len(upstream.logp)):
        return None
    active = upstream.active().cpu()  # a host sync: the matmuls' sizes depend on it
    return None if active.all() else active


def _compact(operands: Operands, odds: Tensor, active: Tensor) -> Tensor:
    """Fill the inactive rows near the top with active ones from below; return the new order."""
    count = int(active.sum())
    holes = (~active[:count]).nonzero()[:, 0]
    movers = active[count:].nonzero()[:, 0] + count
    order = torch.arange(count).index_copy_(0, holes, movers)
    sent = torch.cat([order, holes, movers]).to(odds.device, non_blocking=True)
    order, holes, movers = sent.split([count, len(holes), len(holes)])
    if len(holes):
        operands.backend.copy_rows(odds, odds, source_rows=movers, out_rows=holes)
    return order


def to_block(
    operands: Operands,
    odds: Tensor,
    rows: slice,
    sums: Sums,
    upstream: Upstream,
    active: Tensor | None,
) -> Block | None:
    """Consume the odds of `rows`. `sums`, `upstream` and `active` cover those rows alone."""
    job = operands.job
    kept: Selection = rows
    if active is not None:
        order = _compact(operands, odds, active)
        odds, kept = odds[: len(order)], order + rows.start
        sums, upstream = sums.part(order), upstream.part(order)
    if not len(odds):
        return None
    if upstream.entropy is None:
        return Block(odds, softmax.row_factors(sums, job.scales[kept], upstream.logp), kept)
    slopes = softmax.slopes(sums, job.scales[kept], upstream)
    if job.cap is None:
        operands.backend.odds_to_grads(odds, job.targets[kept], slopes)
    else:  # the cap's derivative is mixed into what was stored, so the exponents are lost
        tokens = operands.rows(kept)
        operands.backend.raw_grads(tokens, operands.projection, sums.shift, slopes, odds)
    return Block(odds, None, kept)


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
