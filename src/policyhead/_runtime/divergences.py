"""The divergences between a student and a teacher, token by token, in plain PyTorch.

`_head/divergence.py` derives these formulas, and `_kernels/divergence.py` has them in Triton.
A token's `u` is the divergence's gradient for its log p, up to a multiple of p.
"""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from policyhead._runtime import checks

Kind = Literal["reverse_kl", "forward_kl", "jsd"]
# For a log-ratio below this, a KL's term is a series whose first omitted power is below fp32's
# rounding. Above it, the direct form loses less than 1e-5 of the term to cancellation.
SERIES_BELOW = 0.25


def _kl_terms(a: Tensor, b: Tensor, gap: Tensor) -> Tensor:
    """`a * gap - a + b`, where `gap` is log(a / b)."""
    if a.dtype == torch.float64:
        near = gap + torch.expm1(-gap)
    else:
        series = 1 + gap * (
            -1 / 3 + gap * (1 / 12 + gap * (-1 / 60 + gap * (1 / 360 - gap / 2520)))
        )
        near = 0.5 * gap * gap * series
    terms = torch.where(gap.abs() < SERIES_BELOW, a * near, a * gap + (b - a))
    return terms.where(a != 0, b)


@dataclass(frozen=True)
class Divergence:
    kind: Kind
    beta: float

    def __post_init__(self) -> None:
        checks.choice("kind", self.kind, get_args(Kind))
        if not 0 < checks.number("beta", self.beta) < 1:
            raise ValueError(
                f"beta must lie strictly between 0 and 1, got {self.beta}. For its limits, use "
                "kind='forward_kl' and kind='reverse_kl'"
            )
        if self.kind != "jsd" and self.beta != 0.5:
            raise ValueError(f"beta is for kind='jsd' only; {self.kind!r} would ignore it")

    def compare(self, log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's term of the divergence, its u, and its p. These are not for autograd."""
        p, q, beta = log_p.exp(), log_q.exp(), self.beta
        gap = (log_p - log_q).masked_fill_(log_p == log_q, 0.0)  # both may be -inf
        if self.kind == "reverse_kl":
            return _kl_terms(p, q, gap), (p * gap).masked_fill_(p == 0, 0.0), p
        if self.kind == "forward_kl":
            return _kl_terms(q, p, -gap), p - q, p
        # log(m / the larger of p and q), in a form that is exactly 0 where they are equal.
        shortfall = torch.expm1(-gap.abs())
        below = torch.where(gap > 0, beta * shortfall, (1 - beta) * shortfall).log1p_()
        p_gap, q_gap = gap.clamp(max=0) - below, (-gap).clamp(max=0) - below
        m = p + beta * (q - p)
        terms = beta * _kl_terms(q, m, q_gap) + (1 - beta) * _kl_terms(p, m, p_gap)
        return terms, ((1 - beta) * p * p_gap).masked_fill_(p == 0, 0.0), p

    def differentiable(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        """The divergence of each row, with its gradient for `log_p`, which is u."""
        terms, u, _ = self.compare(log_p.detach(), log_q)
        finite = log_p.masked_fill(log_p == -torch.inf, 0.0)
        return (terms + u * (finite - finite.detach())).sum(1)
