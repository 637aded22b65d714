"""The head's mathematics: log-probability, entropy and their derivatives, from four numbers a row.

Derivation. Take one row, with final logits z and target t. Softmax is unchanged by a shift, so
subtract the target's logit: x = z - z[t]. The *odds* of token v against the target are
E[v] = exp(x[v]), and S is their sum with the target left out. Then

    p[v] = E[v] / (1 + S)        logp = -log1p(S)        d logp / dz[v] = -E[v] / (1 + S)

and at the target d logp / dz[t] = S / (1 + S). Three things follow.

- The shift is known before the matmul, from one dot product. So each tile of logits becomes odds
  on its own, with no running maximum, and no logit is ever stored or rounded.
- If -S is written at the target, the row of odds is the logits' gradient but for one factor. The
  backward is then two plain matmuls on the stored odds, and the factor goes into their results.
- Odds need range more than precision, so bf16 holds them: rounding one costs the same 0.2% that
  rounding the gradient would.

If the target is so unlikely that S would overflow, the row is shifted by its maximum instead. Then
x[t] is below 0, and exp(x[t]) takes the place of each 1 above. The entropy is
log(1 + S) - sum(x * E) / (1 + S), which needs one more sum.

Glossary.

    row         one live token: a hidden state, and its V logits
    live        not masked. Masked positions are never read.
    raw logit   hidden . weight + bias
    final logit the raw one after the soft cap, times the row's scale
    scale       logit_scale / temperature
    normaliser  the log-sum-exp of a row's final logits
    chunk       a range of rows;  slab: a range of columns;  tile: where the two cross
    jacobian    odds @ weight, which is d logp / d hidden but for each row's factor
    d hidden    the loss's gradient for the hidden states; likewise d weight and d bias
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._runtime import checks
from policyhead._runtime.operands import LOWEST_EXPONENT, LogitGradCoefs, SoftmaxStats


class RowOutputs(NamedTuple):
    """The head's results for live rows, or the loss's gradient for each of them."""

    logp: Tensor
    entropy: Tensor | None = None
    extra_logp: Tensor | None = None
    divergence: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "RowOutputs":
        rest = (None if x is None else function(x) for x in self[1:])
        return RowOutputs(function(self.logp), *rest)

    def has_gradient(self) -> Tensor:
        return _any_nonzero(*self)

    @staticmethod
    def joined(parts: Sequence["RowOutputs"]) -> "RowOutputs":
        logps, *rest = zip(*parts, strict=True)
        return RowOutputs(torch.cat(logps), *(None if x[0] is None else torch.cat(x) for x in rest))


# Takes a chunk's rows and the head's outputs for them, and returns the loss's gradient for those.
Differentiate = Callable[[slice, RowOutputs], RowOutputs]


def equals_next(ordered: Tensor) -> Tensor:
    """Which of these sorted ids equal the next one in their row."""
    return ordered == F.pad(ordered, (0, 1), value=-1)[:, 1:]


class SparseLogitGrad(NamedTuple):
    """A few entries per row of the raw logits' gradient."""

    ids: Tensor  # [n, K]; one outside the matrix is skipped
    values: Tensor

    def merged(self) -> tuple["SparseLogitGrad", Tensor]:
        """Each id once in its row, with its values' sum; and the column that each one came from."""
        ids, order = self.ids.sort(stable=True)
        repeats, dtype = equals_next(ids), checks.float64_if_supported(ids.device)
        running = self.values.gather(1, order).cumsum(1, dtype=dtype)
        columns = torch.arange(1, ids.shape[1] + 1, device=ids.device)
        starts = F.pad(columns * ~repeats, (1, 0)).cummax(1).values[:, :-1]
        sums = running - F.pad(running, (1, 0)).gather(1, starts)
        return SparseLogitGrad(ids.masked_fill(repeats, -1), sums.to(self.values.dtype)), order

    def write(self, matrix: Tensor, rows: Tensor | None = None) -> None:
        """Put the entries into `matrix`. Each id must occur once in its row."""
        ids, values = self
        rows = torch.arange(len(ids), device=ids.device) if rows is None else rows
        # Filtering out the ids to skip would take a host sync. So they write to column 0 instead,
        # and write there the value that column 0 is going to hold anyway.
        given, column = (ids == 0).max(1, keepdim=True)
        first = torch.where(given, values.gather(1, column), matrix[:, :1][rows])
        inside = (ids >= 0) & (ids < matrix.shape[1])
        matrix[rows[:, None], ids * inside] = values.where(inside, first).to(matrix.dtype)


class RowGrads(NamedTuple):
    """The loss's gradient for the per-row numbers that depend on the whole vocabulary."""

    logp: Tensor
    entropy: Tensor | None
    normaliser: Tensor | None = None
    entries: SparseLogitGrad | None = None  # these replace what the other three give there

    @property
    def logp_only(self) -> bool:
        return all(x is None for x in self[1:])

    def has_gradient(self) -> Tensor:
        """Which rows carry a gradient."""
        return _any_nonzero(*self[:3], self.entries and self.entries.values)

    def _map(self, function: Callable[[Tensor], Tensor], ids: Tensor | None) -> "RowGrads":
        entropy, normaliser = (None if x is None else function(x) for x in self[1:3])
        entries = None
        if ids is not None and self.entries is not None:
            entries = SparseLogitGrad(ids, function(self.entries.values))
        return RowGrads(function(self.logp), entropy, normaliser, entries)

    def part(self, rows: slice | Tensor) -> "RowGrads":
        return self._map(lambda x: x[rows], self.entries and self.entries.ids[rows])

    def times(self, factor: Tensor) -> "RowGrads":
        return self._map(lambda x: x * factor, self.entries and self.entries.ids)


def _any_nonzero(first: Tensor, *rest: Tensor | None) -> Tensor:
    flags = first != 0
    for x in rest:
        if x is not None:
            flags = flags | (x != 0 if x.dim() == 1 else (x != 0).any(1))
    return flags


def log_total(stats: SoftmaxStats) -> Tensor:
    """log(1 + S). With log1p, logp keeps its relative accuracy as the probability nears 1."""
    return torch.log1p(stats.odds_sum + torch.expm1(stats.target_exponent))


def _finite_target(stats: SoftmaxStats) -> Tensor:
    return stats.target_exponent.clamp(min=LOWEST_EXPONENT)


def _mean_exponent(stats: SoftmaxStats) -> Tensor:
    """The mean of x under p."""
    target = stats.target_exponent.exp()
    weighted = torch.addcmul(stats.weighted_odds_sum, target, _finite_target(stats))
    return weighted / (stats.odds_sum + target)


def outputs(stats: SoftmaxStats, entropy: bool) -> RowOutputs:
    """Each row's logp and, if asked for, its entropy."""
    total = log_total(stats)
    return RowOutputs(
        stats.target_exponent - total, total - _mean_exponent(stats) if entropy else None
    )


def normaliser(stats: SoftmaxStats, scales: Tensor) -> Tensor:
    return torch.addcmul(log_total(stats), stats.shift, scales)


def row_factors(stats: SoftmaxStats, scales: Tensor, logp_grad: Tensor) -> Tensor:
    """What a row of stored odds is multiplied by to give the raw logits' gradient."""
    return -scales * logp_grad / (stats.odds_sum + stats.target_exponent.exp())


def logit_grad_coefs(stats: SoftmaxStats, scales: Tensor, grads: RowGrads) -> LogitGradCoefs:
    """d logp / dz = [target] - p, d normaliser / dz = p, d entropy / dz = -p * (x - its mean)."""
    constant = row_factors(stats, scales, grads.logp)
    target = -constant * stats.odds_sum
    if grads.normaliser is not None:
        even = row_factors(stats, scales, grads.normaliser)
        constant, target = constant - even, target - even * stats.target_exponent.exp()
    if grads.entropy is None:
        return LogitGradCoefs(constant, None, target)
    linear, mean = row_factors(stats, scales, grads.entropy), _mean_exponent(stats)
    target = target + linear * stats.target_exponent.exp() * (_finite_target(stats) - mean)
    return LogitGradCoefs(constant - linear * mean, linear, target)


def gradient_bound(stats: SoftmaxStats, scales: Tensor, grads: RowGrads) -> Tensor:
    """An upper bound on the size of each row's raw-logit gradients."""
    bound = row_factors(stats, scales, grads.logp).abs() * stats.odds_sum
    if grads.normaliser is not None:
        bound = bound + scales * grads.normaliser.abs()
    if grads.entries is not None:
        bound = bound + grads.entries.values.abs().amax(1)
    if grads.entropy is None:
        return bound
    entropy = log_total(stats) - _mean_exponent(stats)
    return bound + scales * grads.entropy.abs() * (entropy + 1)
