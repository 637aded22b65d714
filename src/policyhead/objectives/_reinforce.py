"""`-logp`: alone, times the advantage, or times that and a weight that carries no gradient."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from policyhead._loss.objective import Objective, Terms, Tokens
from policyhead._runtime import checks
from policyhead.objectives._clipped import clip_metrics
from policyhead.objectives._ratios import log_ratio


def _score_term(logp: Tensor, factor: Tensor) -> Tensor:
    """`-factor * logp`, which is 0 at a factor of 0 even for a banned token's logp of -inf."""
    return -factor * logp.masked_fill(logp.isneginf() & (factor == 0), 0.0)


def _reinforce(tokens: Tokens) -> Tensor:
    return _score_term(tokens.logp, tokens.advantages)


def reinforce() -> Objective:
    """REINFORCE: `-A * logp`, as a mean over all tokens of the step."""
    return Objective(_reinforce, reduction="token_mean", scope="token", zero_at_ties=True)


def _cross_entropy(tokens: Tokens) -> Tensor:
    return -tokens.logp


def cross_entropy() -> Objective:
    """Supervised training: `-logp`, as a mean over all tokens of the step. It reads no advantages.

    To weigh examples or tokens, pass `policy_weights`.
    """
    return Objective(_cross_entropy, reduction="token_mean", scope="token", needs_advantages=False)


def cispo_term(logp: Tensor, ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return _score_term(logp, ratio.detach().clamp(low, high) * advantages)


def _cispo(tokens: Tokens, *, low: float, high: float) -> Terms:
    ratio = log_ratio(tokens).detach().exp()
    policy = cispo_term(tokens.logp, ratio, tokens.advantages, low, high)
    return Terms(policy, metrics=clip_metrics(ratio < low, ratio > high))


def cispo(*, max_ratio: float = 5.0, min_ratio: float | None = None) -> Objective:
    """CISPO: `-clip(r, min_ratio, max_ratio) * A * logp`, with no gradient through the ratio.

    The bounds are on the ratio itself, not on its distance from 1.
    """
    high = checks.number("max_ratio", max_ratio, above=0)
    low = 0.0 if min_ratio is None else min_ratio
    fn = partial(_cispo, low=checks.number("min_ratio", low, at_least=0, at_most=high), high=high)
    return Objective(fn, reduction="token_mean", scope="token", zero_at_ties=True)


def _dppo(tokens: Tokens, *, divergence: str, low: float, high: float, max_ratio: float) -> Terms:
    d = log_ratio(tokens).detach()
    new, old = tokens.logp.detach().exp(), tokens.old_logp.exp()
    if divergence == "tv":
        distance = (new - old).abs()
    else:
        distance = (1 - old) * torch.log((1 - old + 1e-8) / (1 - new + 1e-8)) - old * d
    too_low = (tokens.advantages < 0) & (new < old) & (distance > low)
    too_high = (tokens.advantages > 0) & (new > old) & (distance > high)
    weight = d.exp().clamp(max=max_ratio).masked_fill(too_low | too_high, 0.0)
    policy = _score_term(tokens.logp, weight * tokens.advantages)
    return Terms(policy, metrics=clip_metrics(too_low, too_high))


def dppo(
    *,
    divergence: Literal["tv", "kl"] = "tv",
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    max_ratio: float = 3.0,
) -> Objective:
    """DPPO: `cispo` that drops a token once its probability has moved too far the rewarded way.

    Args:
        divergence: between the old and the new probability of this token against all others:
            total variation or KL.
        clip_low: the most divergence for a token whose probability should fall.
        clip_high: the same for one whose probability should rise.
        max_ratio: caps the ratio, which carries no gradient.
    """
    checks.choice("divergence", divergence, ("tv", "kl"))
    fn = partial(
        _dppo,
        divergence=divergence,
        low=checks.number("clip_low", clip_low, at_least=0),
        high=checks.number("clip_high", clip_high, at_least=0),
        max_ratio=checks.number("max_ratio", max_ratio, above=0),
    )
    return Objective(fn, reduction="token_mean", scope="token", zero_at_ties=True)


@dataclass(frozen=True)
class Vespo:
    k_pos: float
    lambda_pos: float
    k_neg: float
    lambda_neg: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checks.number(name, value, at_least=1e-4 if name.startswith("lambda") else 0)

    def __call__(self, tokens: Tokens) -> Terms:
        bounds = (math.log(1e-8), 20.0)
        dropped = tokens.policy_weights == 0
        own = log_ratio(tokens).detach().clamp(-20, 20) + tokens.policy_weights.log().clamp(*bounds)
        y = tokens.sequence_sum(own.masked_fill(dropped, 0.0)).clamp(*bounds)
        phi = torch.where(
            tokens.advantages >= 0,
            self.k_pos * y - self.lambda_pos * y.expm1(),
            self.k_neg * y - self.lambda_neg * y.expm1(),
        ).exp()
        policy = _score_term(tokens.logp, phi * tokens.advantages).masked_fill(dropped, 0.0)
        return Terms(policy, metrics={"vespo_weight": phi}, weighted=True)


def vespo(
    *, k_pos: float = 2.0, lambda_pos: float = 3.0, k_neg: float = 3.0, lambda_neg: float = 2.0
) -> Objective:
    """VESPO: `-phi * A * logp`, where `phi = W**k * exp(lambda * (1 - W))` carries no gradient.

    W is the product over the sequence of each token's ratio and policy weight, so a correction
    acts through W alone, and a per-sequence weight enters once for every token.
    A token whose policy weight is 0 is left out of both W and the loss.
    The `_pos` pair applies where A >= 0.
    """
    fn = Vespo(k_pos, lambda_pos, k_neg, lambda_neg)
    return Objective(fn, reduction="token_mean", scope="sequence", zero_at_ties=True)
