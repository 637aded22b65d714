"""The schedules for a loss that is not known until the backward."""

from functools import cached_property

import torch
from torch import Tensor

from policyhead._backends.matmul import (
    Selection,
    padded_empty,
    size,
    spans,
    sums_in_fp32,
    within,
)
from policyhead._head import softmax, stored, thin
from policyhead._head.job import Job, Operands
from policyhead._head.plan import Backlog
from policyhead._head.scoring import Swept
from policyhead._head.softmax import Entries, Upstream
from policyhead._head.stored import Block, Grads
from policyhead._runtime.operands import LogitGradCoefs, SoftmaxStats


def _score(operands: Operands, rows: slice, out: Tensor | None) -> SoftmaxStats:
    tokens = operands.rows(rows)
    return operands.backend.odds(tokens, operands.projection, operands.job.entropy, out)


def refill(operands: Operands, odds: Tensor) -> SoftmaxStats:
    return _score(operands, slice(0, len(odds)), odds)


def _forward_frozen(operands: Operands, step: int) -> Swept:
    job, n = operands.job, len(operands.job.live)
    jacobian = operands.accumulators(n, operands.width)
    odds = padded_empty(min(step, n), job.vocab, job.odds_dtype, operands.device)
    parts = []
    for rows in spans(n, step):
        parts.append(_score(operands, rows, odds[: size(rows)]))
        operands.multiply(odds[: size(rows)], operands.projection.weight, jacobian[rows])
    return Swept(SoftmaxStats.joined(parts), jacobian=jacobian)


def forward(operands: Operands) -> Swept:
    job, n = operands.job, len(operands.job.live)
    kept = 0
    # With a support, the sweep is for the entropy, which is mostly only reported.
    if any(job.wanted) and job.stores_odds and not job.restricted:
        if job.plain and not job.wanted.head and (step := job.plan.jacobian_rows(n)):
            return _forward_frozen(operands, step)
        kept = job.plan.kept_rows(n)
    odds, jacobian, parts = None, None, []
    if kept:
        odds = padded_empty(kept, job.vocab, job.odds_dtype, operands.device)
        parts.append(refill(operands, odds))
        if job.plain and job.wanted.hidden and job.plan.early_jacobian(n):
            jacobian = stored.jacobian(operands, odds)
    for part in spans(n - kept, job.plan.scoring_rows(kept)):
        parts.append(_score(operands, slice(kept + part.start, kept + part.stop), None))
    return Swept(SoftmaxStats.joined(parts), odds, jacobian)


def _writes_directly(job: Job, d_weight: Tensor | None, terms: int) -> bool:
    """Whether this many matmuls can write d weight itself, with no second rounding."""
    if d_weight is None or d_weight.dtype == job.scales.dtype:
        return True
    rounds_once = d_weight.dtype == job.odds_dtype and sums_in_fp32(d_weight.device, job.dtype)
    return rounds_once and terms == 1 and job.stores_odds


class _Sweep:
    """Walks the vocabulary slab by slab, so that d weight needs accumulators for one slab only."""

    def __init__(self, operands: Operands, sums: SoftmaxStats, upstream: Upstream) -> None:
        self.operands, self.sums, self.upstream = operands, sums, upstream
        self.undo_gain: Tensor | None = None
        if operands.job.odds_dtype == torch.float16:
            # A power of two lifts the largest gradient to 2**14, whatever the loss scale.
            largest = softmax.gradient_bound(sums, operands.job.scales, upstream).max()
            self.undo_gain = torch.exp2((largest.log2().ceil() - 14).clamp(min=-100))
            self.upstream = upstream.times(1 / self.undo_gain)

    @cached_property
    def slopes(self) -> LogitGradCoefs:
        return softmax.slopes(self.sums, self.operands.job.scales, self.upstream)

    def _recompute(self, rows: Selection, slab: slice, tile: Tensor) -> tuple[Block, Tensor]:
        """A tile's gradient, and the hidden states that it came from."""
        operands = self.operands
        tokens = operands.rows(rows)
        tokens = tokens._replace(targets=tokens.targets - slab.start)
        out = tile[: size(rows), : size(slab)]
        projection, shift = operands.projection.slab(slab), self.sums.shift[rows]
        operands.backend.raw_grads(tokens, projection, shift, self.slopes.part(rows), out)
        if (entries := self.upstream.entries) is not None:
            Entries(entries.ids[rows] - slab.start, entries.values[rows]).write(out)
        return Block(out, None, rows), tokens.hidden

    def run(self, chunks: list[Selection], columns: int, kept: Block | None, grads: Grads) -> None:
        """Recompute `chunks` for each of `grads`; `kept` adds to d weight alone."""
        operands, job = self.operands, self.operands.job
        terms = len(chunks) + (kept is not None)
        direct = _writes_directly(job, grads.weight, terms)
        columns = job.vocab if direct and not chunks else columns
        height = max(map(size, chunks), default=0)
        tile = padded_empty(height, columns, job.odds_dtype, operands.device)
        d_hidden = []
        if grads.hidden is not None:
            d_hidden = [operands.accumulators(size(rows), operands.width) for rows in chunks]
        slab_sum = None if direct else operands.accumulators(columns, operands.width)
        if kept is not None and grads.weight is not None:
            kept_hidden = stored.weight_operand(operands, kept)
        for slab in spans(job.vocab, columns):
            if grads.weight is not None:
                summed = grads.weight[slab] if slab_sum is None else slab_sum[: size(slab)]
                if kept is not None:
                    operands.multiply(kept.matrix[:, slab].T, kept_hidden, summed)
            for i, rows in enumerate(chunks):
                block, hidden = self._recompute(rows, slab, tile)
                if d_hidden:
                    weight = operands.projection.weight[slab]
                    operands.multiply(block.matrix, weight, d_hidden[i], add=slab.start > 0)
                if grads.weight is not None:
                    operands.multiply(block.matrix.T, hidden, summed, add=i > 0 or kept is not None)
                if grads.bias is not None:
                    stored.add_bias_grad(operands, block, grads.bias[slab])
                del hidden
            if grads.weight is not None and not (direct and self.undo_gain is None):
                operands.backend.copy_rows(summed, grads.weight[slab], factors=self.undo_gain)
        if grads.hidden is not None:
            for rows, rows_sum in zip(chunks, d_hidden, strict=True):
                stored.put_hidden_grad(operands, rows_sum, self.undo_gain, rows, grads.hidden)
        if grads.bias is not None and self.undo_gain is not None:
            grads.bias.mul_(self.undo_gain)


def _sweep_rest(
    operands: Operands, sweep: _Sweep, rest: Selection, kept: Block | None, held: int, grads: Grads
) -> None:
    """All but d hidden of the `kept` rows."""
    job = operands.job
    gathered = not (operands.in_place and isinstance(rest, slice) and job.odds_dtype == job.dtype)
    direct = _writes_directly(job, grads.weight, (size(rest) > 0) + (kept is not None))
    tiles = job.plan.tiles(Backlog(size(rest), held, gathered, direct), job.wanted)
    chunks = [within(rest, part) for part in spans(size(rest), tiles.rows)]
    if grads.hidden is not None and not tiles.joint:
        for rows in chunks:
            sweep.run([rows], tiles.columns, None, Grads(grads.hidden, None, None))
    if job.wanted.head:
        sweep.run(
            chunks, tiles.columns, kept, grads if tiles.joint else grads._replace(hidden=None)
        )


def _fill(operands: Operands, saved: Swept, upstream: Upstream, grads: Grads) -> None:
    """From the odds that were kept, and by recomputing the rest."""
    job, n, sums = operands.job, len(operands.job.live), saved.sums
    first = slice(0, 0 if saved.odds is None else len(saved.odds))
    last, early = slice(first.stop, n), upstream.part(first)
    activity = stored.Activity(operands, early, first)
    later = stored.Activity(operands, upstream.part(last), last)
    held = first.stop * job.plan.costs.stored_row
    if saved.jacobian is not None:
        held += saved.jacobian.nbytes
    kept, thinned, step = None, None, job.plan.hidden_rows(held)
    if saved.odds is not None:
        block = stored.to_block(operands, saved.odds, first, sums.part(first), early)
        if grads.bias is not None:
            stored.add_bias_grad(operands, block, grads.bias[: job.vocab])
        thinned = thin.thin(operands, block, 0)
        kept = activity.compact(thin.narrowed(block, thinned))
    whole = kept if thinned is None else None
    if whole is not None and grads.hidden is not None:
        stored.hidden_grad(operands, whole, grads.hidden, step)
    rest = later.rows()
    if whole is not None or size(rest):
        _sweep_rest(operands, _Sweep(operands, sums, upstream), rest, whole, held, grads)
    elif grads.weight is not None:
        grads.weight.zero_()
    if kept is not None and thinned is not None:
        thin.add_grads(operands, kept, thinned, grads, step)


def backward(operands: Operands, saved: Swept, upstream: Upstream) -> Grads:
    """Consumes `saved.odds`; `refill` restores them."""
    job, grads = operands.job, stored.new_grads(operands, operands.weight.dtype)
    if saved.jacobian is None or not upstream.logp_only or grads.hidden is None:
        _fill(operands, saved, upstream, grads)
        return grads
    if job.wanted.head:
        _fill(operands, saved, upstream, grads._replace(hidden=None))
    factors = softmax.row_factors(saved.sums, job.scales, upstream.logp)
    stored.put_hidden_grad(operands, saved.jacobian, factors, slice(0, len(factors)), grads.hidden)
    return grads
