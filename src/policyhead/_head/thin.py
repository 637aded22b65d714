"""`Compute(tolerance=...)`: the backward matmuls on the columns that carry the gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from policyhead import _checks
from policyhead._head import stored
from policyhead._head.job import Operands
from policyhead._head.matrices import padded_width, size, spans, within
from policyhead._head.stored import Block, Grads

_STAND_INS = 1024  # dropped rows of the weight whose mean stands in for all of them


class Columns(NamedTuple):
    kept: Tensor  # their ids, rising
    places: Tensor  # [V], each column's index in `kept`, or -1
    heaviest_dropped: Tensor


def choose(operands: Operands, block: Block) -> Columns | None:
    """Drop the lightest columns, up to the tolerance. None if too few would go to repay it."""
    job, (n, vocab) = operands.job, block.matrix.shape
    if job.dropped is None or not job.plan.thinning_pays(n):
        return None
    mass, order = job.backend.column_mass(block.matrix, block.factors).sort(stable=True)
    running = mass.cumsum(0, dtype=_checks.widest(mass.device))
    shares = running / running[-1]
    # A host sync: the matmuls' sizes depend on it. A gradient that is not finite keeps them all.
    light = int(((shares <= job.tolerance) & running[-1].isfinite()).sum())
    count = padded_width(vocab - light)
    if not job.plan.thin_enough(count):
        return None
    dropped = vocab - count
    job.dropped.clamp_(min=shares[dropped - 1].to(job.dropped.dtype))
    kept = order[dropped:].sort().values
    places = torch.full((vocab,), -1, dtype=torch.int32, device=kept.device)
    places[kept] = torch.arange(count, dtype=torch.int32, device=kept.device)
    return Columns(kept, places, order[max(0, dropped - _STAND_INS) : dropped])


def _hidden_grad(
    operands: Operands, block: Block, columns: Columns, rest: Tensor, out: Tensor, step: int
) -> None:
    weight, job = operands.projection.weight, operands.job
    slab = job.plan.thin_columns(weight.element_size())
    # Embeddings share a large mean, so putting the dropped mass there removes most of the error.
    centre = weight[columns.heaviest_dropped[-slab // 4 :]].mean(0, dtype=rest.dtype)
    for part in spans(len(rest), step):
        summed = torch.outer(rest[part], centre)
        for some in spans(len(columns.kept), slab):
            rows = weight.new_empty(size(some), operands.width)
            job.backend.copy_rows(weight, rows, source_rows=columns.kept[some])
            operands.multiply(block.matrix[part, some], rows, summed, add=True)
            del rows
        factors = None if block.factors is None else block.factors[part]
        stored.put_hidden_grad(operands, summed, factors, within(block.rows, part), out)
        del summed


def add_grads(operands: Operands, block: Block, columns: Columns, grads: Grads, step: int) -> None:
    """Consumes the block. Adds to d weight and d bias, and sets its rows of d hidden."""
    job = operands.job
    if grads.bias is not None:
        stored.add_bias_grad(operands, block, grads.bias[: job.vocab])
    rest = job.backend.keep_columns(block.matrix, columns.places)
    if grads.hidden is not None:
        _hidden_grad(operands, block, columns, rest, grads.hidden, step)
    if grads.weight is not None:
        hidden = stored.weight_operand(operands, block)
        for some in spans(len(columns.kept), job.plan.thin_columns(rest.element_size())):
            summed = operands.accumulators(size(some), operands.width)
            operands.multiply(block.matrix[:, some].T, hidden, summed)
            job.backend.copy_rows(summed, grads.weight, out_rows=columns.kept[some], add=True)
            del summed
