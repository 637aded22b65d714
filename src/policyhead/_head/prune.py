"""`Compute(tolerance=...)`: the backward matmuls on only the columns that carry the gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._backends.matmul import Selection, size, spans
from policyhead._head.problem import Operands
from policyhead._runtime import checks
from policyhead._runtime.live import AsyncScalar

_STAND_INS = 1024  # dropped rows of the weight whose mean stands in for all of them
_UNIT = 64  # columns are kept in whole cache lines


class PrunedColumns(NamedTuple):
    """Says that a gradient matrix holds only the `kept` columns, and multiplies with it."""

    kept: Tensor
    heaviest_dropped: Tensor
    dropped_sums: Tensor  # each row's sum over the dropped columns
    first_row: int  # the row of the call that `dropped_sums` starts at

    def times_weight(self, operands: Operands, matrix: Tensor, rows: Selection) -> Tensor:
        """`matrix @ weight` for these rows of the call."""
        weight, first = operands.vocab.weight, self.first_row
        slab = operands.problem.budget.pruned_slab(weight.element_size())
        own = (
            slice(rows.start - first, rows.stop - first)
            if isinstance(rows, slice)
            else rows - first
        )
        # Embeddings share a large mean, so the dropped mass is put there, which cuts the error.
        centre = weight[self.heaviest_dropped[-slab // 4 :]].mean(0, dtype=self.dropped_sums.dtype)
        product = torch.outer(self.dropped_sums[own], centre)
        for some in spans(len(self.kept), slab):
            gathered = weight.new_empty(size(some), weight.shape[1])
            operands.backend.copy_rows(weight, gathered, source_rows=self.kept[some])
            operands.multiply(matrix[:, some], gathered, product, add=True)
            del gathered
        return product

    def add_to_weight(
        self, operands: Operands, matrix: Tensor, hidden: Tensor, out: Tensor
    ) -> None:
        """Add `matrix.T @ hidden` to the kept rows of `out`."""
        slab = operands.problem.budget.pruned_slab(operands.shape.sum_size)
        for some in spans(len(self.kept), slab):
            product = operands.accumulators(size(some), hidden.shape[1])
            operands.multiply(matrix[:, some].T, hidden, product)
            operands.backend.copy_rows(product, out, out_rows=self.kept[some], add=True)
            del product


def prune_columns(
    operands: Operands, matrix: Tensor, factors: Tensor | None, first_row: int
) -> PrunedColumns | None:
    """Drop the lightest columns, up to the tolerance; or none, if too few would go to repay it.

    The kept ones move to the front of `matrix`. The device decides and moves them, which hides
    the host's wait for their number.
    """
    problem, backend, (n, vocab) = operands.problem, operands.backend, matrix.shape
    if problem.dropped_share is None or not problem.budget.skipping_pays(n):
        return None
    mass, order = backend.column_mass(matrix, factors).sort(stable=True)
    running = mass.cumsum(0, dtype=checks.float64_if_supported(mass.device))
    shares = running / running[-1]
    heavy = vocab - (shares <= problem.tolerance).sum()
    count = (heavy + (_UNIT - 1)) // _UNIT * _UNIT
    # A gradient that is not finite must reach the loss scaler whole.
    count = count.where((count <= problem.budget.most_kept_columns) & running[-1].isfinite(), vocab)
    arriving = AsyncScalar(count)
    by_weight = torch.arange(vocab, device=mass.device) >= vocab - count
    stays = torch.empty_like(by_weight).index_put_((order,), by_weight)
    places = (stays.cumsum(0, dtype=torch.int32) - 1).where(stays, -1)
    dropped_sums = backend.keep_columns(matrix, places, count)
    kept = backend.partition(stays).order
    if not (dropped := vocab - arriving.wait()):
        return None
    problem.dropped_share.clamp_(min=shares[dropped - 1].to(problem.dropped_share.dtype))
    heaviest = order[max(0, dropped - _STAND_INS) : dropped]
    return PrunedColumns(kept[: vocab - dropped], heaviest, dropped_sums, first_row)
