"""`Compute(tolerance=...)`: the backward matmuls on the columns that carry the gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._backends.matmul import size, spans, within
from policyhead._head import stored
from policyhead._head.job import Operands
from policyhead._head.stored import Block, Grads
from policyhead._runtime import checks
from policyhead._runtime.live import AsyncScalar

_STAND_INS = 1024  # dropped rows of the weight whose mean stands in for all of them
_UNIT = 64  # columns are kept in whole cache lines


class Thinned(NamedTuple):
    """A block's matrix now starts with the `kept` columns."""

    kept: Tensor
    heaviest_dropped: Tensor
    rest: Tensor  # each row's sum over the dropped columns
    first: int  # the row of the call that `rest` starts at


def thin(operands: Operands, block: Block, first: int) -> Thinned | None:
    """Drop the lightest columns, up to the tolerance; or none, if too few would go to repay it.

    The device decides and moves the columns, which hides the host's wait for their number.
    """
    job, (n, vocab) = operands.job, block.matrix.shape
    if job.dropped is None or not job.plan.thinning_pays(n):
        return None
    mass, order = job.backend.column_mass(block.matrix, block.factors).sort(stable=True)
    running = mass.cumsum(0, dtype=checks.float64_if_supported(mass.device))
    shares = running / running[-1]
    heavy = vocab - (shares <= job.tolerance).sum()
    count = (heavy + (_UNIT - 1)) // _UNIT * _UNIT
    # A gradient that is not finite must reach the loss scaler whole.
    count = count.where((count <= job.plan.most_thin_columns) & running[-1].isfinite(), vocab)
    arriving = AsyncScalar(count)
    by_weight = torch.arange(vocab, device=mass.device) >= vocab - count
    stays = torch.empty_like(by_weight).index_put_((order,), by_weight)
    places = (stays.cumsum(0, dtype=torch.int32) - 1).where(stays, -1)
    rest = job.backend.keep_columns(block.matrix, places, count)
    kept = job.backend.partition(stays).order
    if not (dropped := vocab - arriving.wait()):
        return None
    job.dropped.clamp_(min=shares[dropped - 1].to(job.dropped.dtype))
    heaviest = order[max(0, dropped - _STAND_INS) : dropped]
    return Thinned(kept[: vocab - dropped], heaviest, rest, first)


def narrowed(block: Block, thinned: Thinned | None) -> Block:
    return block if thinned is None else block._replace(matrix=block.matrix[:, : len(thinned.kept)])


def _weight_grad(operands: Operands, block: Block, kept: Tensor, out: Tensor) -> None:
    job, hidden = operands.job, stored.weight_operand(operands, block)
    for some in spans(len(kept), job.plan.thin_columns(job.scales.element_size())):
        summed = operands.accumulators(size(some), operands.width)
        operands.multiply(block.matrix[:, some].T, hidden, summed)
        job.backend.copy_rows(summed, out, out_rows=kept[some], add=True)
        del summed


def _hidden_grad(
    operands: Operands, block: Block, thinned: Thinned, out: Tensor, step: int
) -> None:
    weight, job, rows = operands.projection.weight, operands.job, block.rows
    slab = job.plan.thin_columns(weight.element_size())
    rest = thinned.rest if isinstance(rows, slice) else thinned.rest[rows - thinned.first]
    # Embeddings share a large mean, so putting the dropped mass there removes most of the error.
    centre = weight[thinned.heaviest_dropped[-slab // 4 :]].mean(0, dtype=rest.dtype)
    for part in spans(len(rest), step):
        summed = torch.outer(rest[part], centre)
        for some in spans(len(thinned.kept), slab):
            gathered = weight.new_empty(size(some), operands.width)
            job.backend.copy_rows(weight, gathered, source_rows=thinned.kept[some])
            operands.multiply(block.matrix[part, some], gathered, summed, add=True)
            del gathered
        factors = None if block.factors is None else block.factors[part]
        stored.put_hidden_grad(operands, summed, factors, within(rows, part), out)
        del summed


def add_grads(operands: Operands, block: Block, thinned: Thinned, grads: Grads, step: int) -> None:
    """Adds to d weight, and sets the block's rows of d hidden."""
    if grads.weight is not None:
        _weight_grad(operands, block, thinned.kept, grads.weight)
    if grads.hidden is not None:
        _hidden_grad(operands, block, thinned, grads.hidden, step)
