"""From the logits' gradient to d hidden, d weight and d bias.

Every schedule that has stored a chunk of the gradient hands it to `accumulate`. Rows whose odds
were not stored are formed again by `SlabBackward`, a tile at a time.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._backends.matmul import Selection, padded_empty, size, spans, sums_in_fp32, within
from policyhead._head import softmax
from policyhead._head.plan import RecomputeWork
from policyhead._head.problem import Operands
from policyhead._head.prune import PrunedColumns, prune_columns
from policyhead._head.scorer import ForwardCache
from policyhead._head.softmax import RowGrads, SparseLogitGrad
from policyhead._runtime.live import AsyncScalar
from policyhead._runtime.operands import LogitGradCoefs, SoftmaxStats


class Grads(NamedTuple):
    """Each is None if nobody needs it."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def new_grads(operands: Operands, weight_dtype: torch.dtype) -> Grads:
    """Zeros, but for the weight's real rows, which the caller writes. d bias is kept wide."""
    hidden, weight, needs = operands.hidden, operands.weight, operands.shape.needs_grad
    d_weight = None
    if needs.weight:
        d_weight = weight.new_empty(weight.shape, dtype=weight_dtype)
        d_weight[operands.shape.vocab :].zero_()
    # The ranks' parts of d hidden are added before they are rounded.
    dtype = operands.problem.scales.dtype if operands.shape.sharded else hidden.dtype
    return Grads(
        hidden.new_zeros(hidden.shape, dtype=dtype) if needs.hidden else None,
        d_weight,
        operands.accumulators(len(weight)).zero_() if needs.bias else None,
    )


class LogitGrad(NamedTuple):
    """The raw logits' gradient for some rows: `matrix` times one factor per row, if any."""

    matrix: Tensor
    factors: Tensor | None
    rows: Selection
    pruned: PrunedColumns | None = None

    @classmethod
    def from_odds(
        cls, operands: Operands, odds: Tensor, rows: slice, stats: SoftmaxStats, grads: RowGrads
    ) -> "LogitGrad":
        """This may write over the odds. `stats` and `grads` cover `rows` alone."""
        problem, backend = operands.problem, operands.backend
        if grads.logp_only:
            return cls(odds, softmax.row_factors(stats, problem.scales[rows], grads.logp), rows)
        coefs = softmax.logit_grad_coefs(stats, problem.scales[rows], grads)
        if problem.cap is None:
            backend.odds_to_grads(odds, problem.targets[rows], coefs)
        else:  # the cap's derivative is mixed into what was stored, so the exponents are lost
            backend.recompute_grads(operands.tokens(rows), operands.vocab, stats.shift, coefs, odds)
        if grads.entries is not None:
            grads.entries.write(odds)
        return cls(odds, None, rows)

    def scaled_hidden(self, operands: Operands) -> Tensor:
        """What the matrix's transpose is multiplied by to give d weight."""
        return operands.trained(operands.scaled_hidden(self.rows, self.factors, self.matrix.dtype))

    def add_to_bias(self, operands: Operands, out: Tensor) -> None:
        matrix, factors = self.matrix, self.factors
        column = matrix.new_ones(len(matrix)) if factors is None else factors.to(matrix.dtype)
        operands.multiply(matrix.T, column[:, None], out[:, None], add=True)

    def write_hidden(self, operands: Operands, out: Tensor, step: int) -> None:
        """Set these rows of d hidden, summing `step` of them at a time."""
        for part in spans(size(self.rows), step):
            rows = within(self.rows, part)
            if self.pruned is None:
                product = times_weight(operands, self.matrix[part])
            else:
                product = self.pruned.times_weight(operands, self.matrix[part], rows)
            factors = None if self.factors is None else self.factors[part]
            put_hidden_grad(operands, product, factors, rows, out)
            del product


def times_weight(operands: Operands, matrix: Tensor) -> Tensor:
    out = operands.accumulators(len(matrix), operands.shape.width)
    operands.multiply(matrix, operands.vocab.weight, out)
    return out


def put_hidden_grad(
    operands: Operands, product: Tensor, factors: Tensor | None, rows: Selection, out: Tensor
) -> None:
    """Scale and round `product`, and put each row where its hidden state came from."""
    positions, flat = operands.problem.live.positions[rows], out.view(-1, out.shape[-1])
    operands.backend.copy_rows(product, flat, factors=factors, out_rows=positions)


class NonzeroRows:
    """Which of some rows carry a gradient. If it would not pay to ask, all are taken to.

    Making one asks the device, and using it waits for the answer. Work queued in between is free.
    """

    def __init__(
        self, operands: Operands, grads: RowGrads | None, rows: slice, matmuls: int = 2
    ) -> None:
        """`grads` covers `rows` alone; None asks nothing. See `Budget.skipping_pays`."""
        self._backend, self._rows, self._count = operands.backend, rows, None
        pays = operands.problem.budget.skipping_pays(size(rows), matmuls)
        if grads is not None and size(rows) and pays:
            numbers, self._order, _ = self._backend.partition(grads.has_gradient().contiguous())
            self._count = AsyncScalar(numbers[0])

    def _wait(self) -> int:
        return size(self._rows) if self._count is None else self._count.wait()

    def rows(self) -> Selection:
        count = self._wait()
        return self._rows if count == size(self._rows) else self._order[:count] + self._rows.start

    def compact(self, grad: LogitGrad) -> LogitGrad | None:
        """Keep the nonzero rows, by moving the last of them into the first gaps."""
        n, count = size(self._rows), self._wait()
        if count in (0, n):
            return grad if count else None
        # Only the gaps among the first `count` rows need filling, and the host does not know how
        # many those are. A move too many only copies a row to a place that is cut off anyway.
        moves = min(count, n - count)
        gaps, movers = self._order[n - moves :], self._order[count - moves : count]
        self._backend.copy_rows(grad.matrix, grad.matrix, source_rows=movers, out_rows=gaps)
        order = torch.arange(n, device=gaps.device).index_copy_(0, gaps, movers)[:count]
        factors = None if grad.factors is None else grad.factors[order]
        return LogitGrad(grad.matrix[:count], factors, order + self._rows.start, grad.pruned)


def accumulate(
    operands: Operands,
    whole: LogitGrad,
    nonzero: NonzeroRows,
    grads: Grads,
    *,
    overlap_columns: int = 0,
    hidden_step: int | None = None,
) -> LogitGrad | None:
    """The backward matmuls of one chunk: d weight += grad.T @ hidden, d hidden = grad @ weight.

    The chunk that starts at row 0 sets d weight, and later ones add to it. The first
    `overlap_columns` rows of d weight use every token, so that the GPU has work while the host
    learns which tokens to skip. Returns the gradient with those tokens left out, if any remain.
    """
    assert isinstance(whole.rows, slice)
    vocab, hidden = operands.shape.vocab, None
    add = whole.rows.start > 0  # an earlier chunk has set d weight
    if grads.bias is not None:
        whole.add_to_bias(operands, grads.bias[:vocab])
    if grads.weight is not None and overlap_columns:
        hidden = whole.scaled_hidden(operands)
        operands.multiply(
            whole.matrix[:, :overlap_columns].T, hidden, grads.weight[:overlap_columns], add
        )
    if operands.problem.budget.prunes and (
        pruned := prune_columns(operands, whole.matrix, whole.factors, whole.rows.start)
    ):
        whole = whole._replace(matrix=whole.matrix[:, : len(pruned.kept)], pruned=pruned)
    grad = nonzero.compact(whole)

    if grads.weight is not None and not add and (grad is None or grad.pruned):
        grads.weight[overlap_columns:].zero_()
    if grads.weight is not None and grad is not None:
        if hidden is None or grad is not whole:
            del hidden  # before its successor is allocated
            hidden = grad.scaled_hidden(operands)
        if grad.pruned:
            grad.pruned.add_to_weight(operands, grad.matrix, hidden, grads.weight)
        else:
            operands.multiply(
                grad.matrix[:, overlap_columns:].T, hidden, grads.weight[overlap_columns:vocab], add
            )
        del hidden
    if grads.hidden is not None and grad is not None:
        grad.write_hidden(operands, grads.hidden, hidden_step or len(grad.matrix))
    return grad


def writes_directly(operands: Operands, d_weight: Tensor | None, terms: int) -> bool:
    """Whether this many matmuls can write d weight itself, with no second rounding."""
    problem, odds_dtype = operands.problem, operands.shape.odds_dtype
    if d_weight is None or d_weight.dtype == problem.scales.dtype:
        return True
    rounds_once = d_weight.dtype == odds_dtype and sums_in_fp32(d_weight.device, problem.dtype)
    return rounds_once and terms == 1 and odds_dtype != torch.float16


class SlabBackward:
    """Walks the vocabulary slab by slab, so that d weight needs accumulators for one slab only.

    It sums d weight over the kept odds and the rows that it recomputes, of which there may be none.
    """

    def __init__(self, operands: Operands, stats: SoftmaxStats, row_grads: RowGrads) -> None:
        self.operands, self.stats, self.row_grads = operands, stats, row_grads
        self.fp16_unscale: Tensor | None = None
        if operands.shape.odds_dtype == torch.float16:
            # A power of two lifts the largest gradient to 2**14, whatever the loss scale.
            largest = softmax.gradient_bound(stats, operands.problem.scales, row_grads).max()
            self.fp16_unscale = torch.exp2((largest.log2().ceil() - 14).clamp(min=-100))
            self.row_grads = row_grads.times(1 / self.fp16_unscale)

    @cached_property
    def coefs(self) -> LogitGradCoefs:
        return softmax.logit_grad_coefs(self.stats, self.operands.problem.scales, self.row_grads)

    def run(self, rows: Selection, kept: LogitGrad | None, held: int, grads: Grads) -> None:
        """Set d weight and these rows of d hidden. `kept` adds to d weight, before its rounding."""
        operands, shape = self.operands, self.operands.shape
        as_they_lie = isinstance(rows, slice) and shape.odds_dtype == operands.problem.dtype
        direct = writes_directly(operands, grads.weight, (size(rows) > 0) + (kept is not None))
        work = RecomputeWork(size(rows), held, not (operands.in_place and as_they_lie), direct)
        tiles = operands.problem.budget.tiles(work)
        chunks = [within(rows, part) for part in spans(size(rows), tiles.rows)]
        if grads.hidden is not None and not tiles.joint:
            for chunk in chunks:
                self._walk([chunk], tiles.columns, None, Grads(grads.hidden, None, None))
        if shape.needs_grad.head:
            rest = grads if tiles.joint else grads._replace(hidden=None)
            self._walk(chunks, tiles.columns, kept, rest)

    def _tile(self, rows: Selection, slab: slice, buffer: Tensor) -> tuple[Tensor, Tensor]:
        """A tile's gradient, and what its transpose is multiplied by to give d weight."""
        operands, out = self.operands, buffer[: size(rows), : size(slab)]
        tokens = operands.tokens(rows)
        tokens = tokens._replace(targets=tokens.targets - slab.start)
        operands.backend.recompute_grads(
            tokens, operands.vocab.slab(slab), self.stats.shift[rows], self.coefs.part(rows), out
        )
        if (entries := self.row_grads.entries) is not None:
            SparseLogitGrad(entries.ids[rows] - slab.start, entries.values[rows]).write(out)
        return out, operands.trained(tokens.hidden)

    def _walk(
        self, chunks: list[Selection], columns: int, kept: LogitGrad | None, grads: Grads
    ) -> None:
        operands, shape, unscale = self.operands, self.operands.shape, self.fp16_unscale
        direct = writes_directly(operands, grads.weight, len(chunks) + (kept is not None))
        columns = shape.vocab if direct and not chunks else columns
        height = max(map(size, chunks), default=0)
        buffer = padded_empty(height, columns, shape.odds_dtype, operands.device)
        d_hidden = []
        if grads.hidden is not None:
            d_hidden = [operands.accumulators(size(rows), shape.width) for rows in chunks]
        slab_sum = None if direct else operands.accumulators(columns, operands.weight.shape[1])
        if kept is not None and grads.weight is not None:
            kept_hidden = kept.scaled_hidden(operands)
        for slab in spans(shape.vocab, columns):
            if grads.weight is not None:
                summed = grads.weight[slab] if slab_sum is None else slab_sum[: size(slab)]
                if kept is not None:
                    operands.multiply(kept.matrix[:, slab].T, kept_hidden, summed)
            for i, rows in enumerate(chunks):
                tile, hidden = self._tile(rows, slab, buffer)
                if d_hidden:
                    operands.multiply(
                        tile, operands.vocab.weight[slab], d_hidden[i], slab.start > 0
                    )
                if grads.weight is not None:
                    operands.multiply(tile.T, hidden, summed, add=i > 0 or kept is not None)
                if grads.bias is not None:
                    LogitGrad(tile, None, rows).add_to_bias(operands, grads.bias[slab])
                del hidden
            if grads.weight is not None and not (direct and unscale is None):
                operands.backend.copy_rows(summed, grads.weight[slab], factors=unscale)
        if grads.hidden is not None:
            for rows, product in zip(chunks, d_hidden, strict=True):
                put_hidden_grad(operands, product, unscale, rows, grads.hidden)
        if grads.bias is not None and unscale is not None:
            grads.bias.mul_(unscale)


def dense_backward(operands: Operands, cache: ForwardCache, row_grads: RowGrads) -> Grads:
    """The backward of a forward that did not know the loss. It may write over the kept odds."""
    problem, grads = operands.problem, new_grads(operands, operands.weight.dtype)
    if cache.jacobian is None or not row_grads.logp_only or grads.hidden is None:
        _from_odds(operands, cache, row_grads, grads)
        return grads
    if operands.shape.needs_grad.head:
        _from_odds(operands, cache, row_grads, grads._replace(hidden=None))
    factors = softmax.row_factors(cache.stats, problem.scales, row_grads.logp)
    put_hidden_grad(operands, cache.jacobian, factors, slice(0, len(factors)), grads.hidden)
    return grads


def _from_odds(operands: Operands, cache: ForwardCache, row_grads: RowGrads, grads: Grads) -> None:
    """Use the odds that were kept, and recompute the others."""
    first = slice(0, 0 if cache.odds is None else len(cache.odds))
    last, first_grads = slice(first.stop, len(operands.problem.live)), row_grads.part(first)
    nonzero = NonzeroRows(operands, first_grads, first, matmuls=2 if cache.jacobian is None else 1)
    later = NonzeroRows(operands, row_grads.part(last), last)
    held = first.stop * operands.shape.stored_row
    held += 0 if cache.jacobian is None else cache.jacobian.nbytes
    kept = None
    if cache.odds is not None:
        # The kept rows' d weight waits for that of the others, so that their sum is rounded once.
        whole = LogitGrad.from_odds(
            operands, cache.odds, first, cache.stats.part(first), first_grads
        )
        step = operands.problem.budget.hidden_step(held)
        kept = accumulate(operands, whole, nonzero, grads._replace(weight=None), hidden_step=step)
    rest, unpruned = later.rows(), None if kept is None or kept.pruned else kept
    if unpruned is not None or size(rest):
        SlabBackward(operands, cache.stats, row_grads).run(rest, unpruned, held, grads)
    elif grads.weight is not None:
        grads.weight.zero_()
    if kept is not None and kept.pruned and grads.weight is not None:
        kept.pruned.add_to_weight(operands, kept.matrix, kept.scaled_hidden(operands), grads.weight)


def sparse_backward(operands: Operands, sparse: SparseLogitGrad) -> Grads:
    """Each gradient is a weighted sum of gathered rows, so no other row is read."""
    grads, sum_rows = new_grads(operands, operands.weight.dtype), operands.backend.sum_rows
    (n, per_row), device = sparse.ids.shape, operands.device
    ids, values = sparse.ids.flatten(), sparse.values.flatten()
    if grads.hidden is not None:
        starts = torch.arange(0, (n + 1) * per_row, per_row, device=device)
        flat = grads.hidden.view(-1, operands.shape.width)
        sum_rows(operands.vocab.weight, ids, values, starts, flat, operands.problem.live.positions)
    if operands.shape.needs_grad.head:
        # Each row of d weight is then one run of entries, so no atomics are needed.
        ids, order = ids.sort(stable=True)
        every_id = torch.arange(operands.shape.vocab + 1, dtype=ids.dtype, device=device)
        starts, values, rows = torch.searchsorted(ids, every_id), values[order], order // per_row
        if grads.weight is not None:
            matrix, places = operands.hidden_rows
            sum_rows(operands.trained(matrix), places[rows], values, starts, grads.weight)
        if grads.bias is not None:
            sum_rows(values.new_ones(n, 1), rows, values, starts, grads.bias[:, None])
    return grads
