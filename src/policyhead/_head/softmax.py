"""Log-probability, entropy and their derivatives, from a row's `Sums`."""

from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._operands import Slopes, Sums


class Upstream(NamedTuple):
    """The loss's gradient for each row's logp and, if it has one, entropy."""

    logp: Tensor
    entropy: Tensor | None

    @classmethod
    def of(cls, logp: Tensor | None, entropy: Tensor | None, sums: Sums) -> "Upstream":
        """From what autograd passes, which is None for an output that the loss did not use."""
        return cls(torch.zeros_like(sums.gap) if logp is None else logp, entropy)

    def active(self) -> Tensor:
        """Which rows carry a gradient."""
        nonzero = self.logp != 0
        return nonzero if self.entropy is None else nonzero | (self.entropy != 0)

    def part(self, rows: slice | Tensor) -> "Upstream":
        return Upstream(self.logp[rows], None if self.entropy is None else self.entropy[rows])

    def times(self, factor: Tensor) -> "Upstream":
        return Upstream(self.logp * factor, None if self.entropy is None else self.entropy * factor)


def _log_total(sums: Sums) -> Tensor:
    # log1p keeps logp's relative accuracy as the target's probability nears 1.
    return torch.log1p(sums.others + torch.expm1(sums.gap))


def _target_gap(sums: Sums) -> Tensor:
    return sums.gap.clamp(min=-1e4)  # a target logit of -inf has odds 0, and 0 * -inf is NaN


def _mean_exponent(sums: Sums) -> Tensor:
    target = sums.gap.exp()
    return torch.addcmul(sums.moment, target, _target_gap(sums)) / (sums.others + target)


def scores(sums: Sums, entropy: bool) -> tuple[Tensor, Tensor | None]:
    """Each row's logp and, if asked for, entropy."""
    log_total = _log_total(sums)
    return sums.gap - log_total, log_total - _mean_exponent(sums) if entropy else None


def row_factors(sums: Sums, scales: Tensor, logp_grad: Tensor) -> Tensor:
    """What a row of stored odds is multiplied by to give the raw logits' gradient."""
    return -scales * logp_grad / (sums.others + sums.gap.exp())


def slopes(sums: Sums, scales: Tensor, upstream: Upstream) -> Slopes:
    """d logp / dz = [target] - p, and d entropy / dz = -p * (x - the mean of x)."""
    constant = row_factors(sums, scales, upstream.logp)
    target = -constant * sums.others
    if upstream.entropy is None:
        return Slopes(constant, None, target)
    linear = row_factors(sums, scales, upstream.entropy)
    mean = _mean_exponent(sums)
    target = target + linear * sums.gap.exp() * (_target_gap(sums) - mean)
    return Slopes(constant - linear * mean, linear, target)


def gradient_bound(sums: Sums, scales: Tensor, upstream: Upstream) -> Tensor:
    """An upper bound on the size of each row's raw-logit gradients."""
    bound = row_factors(sums, scales, upstream.logp).abs() * sums.others
    if upstream.entropy is None:
        return bound
    entropy = _log_total(sums) - _mean_exponent(sums)
    return bound + scales * upstream.entropy.abs() * (entropy + 1)
