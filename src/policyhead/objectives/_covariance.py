"""Objectives that restrain the tokens whose advantage and log-probability covary most."""

from functools import partial

import torch
from torch import Tensor

from policyhead._loss.objective import Objective, Terms, Tokens, log_ratio, safe_exp
from policyhead._runtime import checks
from policyhead.objectives._clipped import Clipped
from policyhead.objectives._modified import token_count


def _covariance(tokens: Tokens) -> Tensor:
    logp = tokens.logp.detach()
    return (tokens.advantages - tokens.advantages.mean()) * (logp - logp.mean())


def _highest(scores: Tensor, fraction: float) -> Tensor:
    """Flags that fraction of the tokens, but at least one."""
    last = (fraction * token_count(scores)).long().clamp(min=1)
    return scores.argsort(descending=True, stable=True).argsort() < last


def _clip_cov(
    tokens: Tokens, *, clipped: Clipped, fraction: float, low: float, high: float
) -> Terms:
    terms, covariance = clipped(tokens), _covariance(tokens)
    metrics = dict(terms.metrics or {})
    eligible = (covariance > low) & (covariance < high) & ~metrics["clip_fraction"]
    chosen = eligible & _highest(torch.rand_like(covariance).masked_fill(~eligible, -1.0), fraction)
    return Terms(terms.policy.masked_fill(chosen, 0.0), metrics=metrics | {"cov_fraction": chosen})


def clip_cov(
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    fraction: float = 2e-4,
    cov_low: float = 1.0,
    cov_high: float = 5.0,
) -> Objective:
    """Clip-Cov: the clipped loss, less a random few tokens of high covariance.

    A token's covariance is `(A - mean A) * (logp - mean logp)` over its micro-batch. Of the
    unclipped tokens with a covariance between `cov_low` and `cov_high`, up to `fraction` of the
    micro-batch (at least one) are dropped, drawn with torch's global generator.

    Paper: https://arxiv.org/abs/2505.22617
    """
    fn = partial(
        _clip_cov,
        clipped=Clipped(clip_low, clip_high),
        fraction=checks.number("fraction", fraction, above=0, at_most=1),
        low=checks.number("cov_low", cov_low),
        high=checks.number("cov_high", cov_high, above=cov_low),
    )
    return Objective(fn, reduction="token_mean")


def _kl_cov(tokens: Tokens, *, fraction: float, coef: float) -> Terms:
    d, chosen = log_ratio(tokens), _highest(_covariance(tokens), fraction)
    policy = -tokens.advantages * safe_exp(d) + coef * chosen.to(d.dtype) * d.abs()
    return Terms(policy, metrics={"cov_fraction": chosen})


def kl_cov(*, fraction: float = 2e-4, coef: float = 0.1) -> Objective:
    """KL-Cov: `-A * r`, plus `coef * abs(logp - old_logp)` on the tokens of highest covariance.

    Those are `fraction` of the micro-batch, but at least one. See `clip_cov` for the covariance.

    Paper: https://arxiv.org/abs/2505.22617
    """
    fn = partial(
        _kl_cov,
        fraction=checks.number("fraction", fraction, above=0, at_most=1),
        coef=checks.number("coef", coef, at_least=0),
    )
    return Objective(fn, reduction="token_mean")
