"""Log-probability, entropy and their derivatives, from a row's `SoftmaxStats`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._runtime.operands import LogitGradCoefs, SoftmaxStats


class Scores(NamedTuple):
    """The results for live rows, or the loss's gradient for them."""

    logp: Tensor
    entropy: Tensor | None = None
    extra_logp: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Scores":
        return Scores(function(self.logp), *(None if x is None else function(x) for x in self[1:]))

    def active(self) -> Tensor:
        return _any_nonzero(*self)


class Entries(NamedTuple):
    """A few entries per row of the raw logits' gradient."""

    ids: Tensor  # [n, K]; one outside the matrix is skipped
    values: Tensor

    def write(self, matrix: Tensor, rows: Tensor | None = None) -> None:
        """Each id must occur once in its row."""
        ids, values = self
        rows = torch.arange(len(ids), device=ids.device) if rows is None else rows
        # Picking out the others would take a host sync, so they repeat the write to column 0.
        given, column = (ids == 0).max(1, keepdim=True)
        first = torch.where(given, values.gather(1, column), matrix[:, :1][rows])
        inside = (ids >= 0) & (ids < matrix.shape[1])
        matrix[rows[:, None], ids * inside] = values.where(inside, first).to(matrix.dtype)


class Upstream(NamedTuple):
    """The loss's gradient for each row's logp, entropy and log-sum-exp."""

    logp: Tensor
    entropy: Tensor | None
    normaliser: Tensor | None = None
    entries: Entries | None = None  # replace what the other three give there

    @property
    def logp_only(self) -> bool:
        return all(x is None for x in self[1:])

    def active(self) -> Tensor:
        """Which rows carry a gradient."""
        return _any_nonzero(*self[:3], self.entries and self.entries.values)

    def _map(self, function: Callable[[Tensor], Tensor], ids: Tensor | None) -> "Upstream":
        entropy, normaliser = (None if x is None else function(x) for x in self[1:3])
        entries = None
        if ids is not None and self.entries is not None:
            entries = Entries(ids, function(self.entries.values))
        return Upstream(function(self.logp), entropy, normaliser, entries)

    def part(self, rows: slice | Tensor) -> "Upstream":
        return self._map(lambda x: x[rows], self.entries and self.entries.ids[rows])

    def times(self, factor: Tensor) -> "Upstream":
        return self._map(lambda x: x * factor, self.entries and self.entries.ids)


def _any_nonzero(first: Tensor, *rest: Tensor | None) -> Tensor:
    flags = first != 0
    for x in rest:
        if x is not None:
            flags = flags | (x != 0 if x.dim() == 1 else (x != 0).any(1))
    return flags


def _log_total(sums: SoftmaxStats) -> Tensor:
    # log1p keeps logp's relative accuracy as the target's probability nears 1.
    return torch.log1p(sums.others + torch.expm1(sums.gap))


def _target_gap(sums: SoftmaxStats) -> Tensor:
    return sums.gap.clamp(min=-1e4)  # a target logit of -inf has odds 0, and 0 * -inf is NaN


def _mean_exponent(sums: SoftmaxStats) -> Tensor:
    target = sums.gap.exp()
    return torch.addcmul(sums.moment, target, _target_gap(sums)) / (sums.others + target)


def scores(sums: SoftmaxStats, entropy: bool) -> tuple[Tensor, Tensor | None]:
    """Each row's logp and, if asked for, entropy."""
    log_total = _log_total(sums)
    return sums.gap - log_total, log_total - _mean_exponent(sums) if entropy else None


def row_factors(sums: SoftmaxStats, scales: Tensor, logp_grad: Tensor) -> Tensor:
    """What a row of stored odds is multiplied by to give the raw logits' gradient."""
    return -scales * logp_grad / (sums.others + sums.gap.exp())


def normaliser(sums: SoftmaxStats, scales: Tensor) -> Tensor:
    """The log-sum-exp of each row's final logits."""
    return torch.addcmul(_log_total(sums), sums.shift, scales)


def exponents(logits: Tensor, sums: SoftmaxStats, scales: Tensor) -> Tensor:
    """x for a few final logits per row. Another rank's may lie far above the shift."""
    return (logits - (sums.shift * scales)[:, None]).clamp(-1e4, 80)


def slopes(sums: SoftmaxStats, scales: Tensor, upstream: Upstream) -> LogitGradCoefs:
    """d logp / dz = [target] - p, d normaliser / dz = p, d entropy / dz = -p * (x - its mean)."""
    constant = row_factors(sums, scales, upstream.logp)
    target = -constant * sums.others
    if upstream.normaliser is not None:
        even = row_factors(sums, scales, upstream.normaliser)
        constant, target = constant - even, target - even * sums.gap.exp()
    if upstream.entropy is None:
        return LogitGradCoefs(constant, None, target)
    linear = row_factors(sums, scales, upstream.entropy)
    mean = _mean_exponent(sums)
    target = target + linear * sums.gap.exp() * (_target_gap(sums) - mean)
    return LogitGradCoefs(constant - linear * mean, linear, target)


def gradient_bound(sums: SoftmaxStats, scales: Tensor, upstream: Upstream) -> Tensor:
    """An upper bound on the size of each row's raw-logit gradients."""
    bound = row_factors(sums, scales, upstream.logp).abs() * sums.others
    if upstream.normaliser is not None:
        bound = bound + scales * upstream.normaliser.abs()
    if upstream.entries is not None:
        bound = bound + upstream.entries.values.abs().amax(1)
    if upstream.entropy is None:
        return bound
    entropy = _log_total(sums) - _mean_exponent(sums)
    return bound + scales * upstream.entropy.abs() * (entropy + 1)
