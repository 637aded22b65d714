"""`-logp`: alone, times the advantage, or times that and a weight that carries no gradient."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from policyhead._loss.objective import Objective, Terms, Tokens, log_ratio
from policyhead._runtime import checks
from policyhead.objectives._clipped import clip_metrics
from policyhead.objectives._modified import listed_logp


def _score_term(logp: Tensor, factor: Tensor) -> Tensor:
    """`-factor * logp`, which is 0 at a factor of 0 even for a banned token's logp of -inf."""
    return -factor * logp.masked_fill(logp.isneginf() & (factor == 0), 0.0)


def _reinforce(tokens: Tokens) -> Tensor:
    return _score_term(tokens.logp, tokens.advantages)


def reinforce() -> Objective:
    """REINFORCE: `-A * logp`, as a mean over all tokens of the step.

    Paper: https://doi.org/10.1007/BF00992696
    """
    return Objective(_reinforce, reduction="token_mean", scope="token", zero_at_ties=True)


def _dro(tokens: Tokens, *, beta: float) -> Tensor:
    return _reinforce(tokens) + beta / 2 * log_ratio(tokens).square()


def dro(*, beta: float = 0.1) -> Objective:
    """DRO, as in verl: `-A * logp + beta / 2 * (logp - old_logp)**2`, a mean over all tokens.

    The square takes the place of a clip. It pulls every token back to `old_logp`, so ties are
    trained too. It belongs to the policy term, so corrections and masks scale it. verl has no
    default for `beta`.

    It is named after https://arxiv.org/abs/2405.19107, whose loss is per sequence and learns a
    value function.
    """
    fn = partial(_dro, beta=checks.number("beta", beta, above=0))
    return Objective(fn, reduction="token_mean", scope="token")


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

    Paper: https://arxiv.org/abs/2506.13585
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

    Paper: https://arxiv.org/abs/2602.04879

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


def _ipo(tokens: Tokens, *, eps: float, max_ratio: float) -> Terms:
    d, change = log_ratio(tokens), tokens.logp.detach().exp() - tokens.old_logp.exp()
    too_low, too_high = change < -eps, change > eps
    # Subtracting a constant caps the ratio and keeps its gradient, which a clamp would end.
    ratio = (d - (d.detach() - math.log(max_ratio)).clamp(min=0)).exp()
    policy = -tokens.advantages * ratio.masked_fill(too_low | too_high, 0.0)
    return Terms(policy, metrics=clip_metrics(too_low, too_high))


def ipo(*, eps: float = 0.3, max_ratio: float = 1e4) -> Objective:
    """prime-rl's IPO: `-A * r`, less the tokens whose probability has moved too far either way.

    It is INTELLECT Policy Optimization, not the preference loss of the same initials. prime-rl
    measures from the sampler, so to match it pass the sampler's values as `old_logp`.

    Source: https://docs.primeintellect.ai/prime-rl/ipo.md

    Args:
        eps: the most that a token's probability may differ from `exp(old_logp)`.
        max_ratio: caps the ratio. A capped token keeps the gradient `-A * max_ratio`.
    """
    fn = partial(
        _ipo,
        eps=checks.number("eps", eps, at_least=0),
        max_ratio=checks.number("max_ratio", max_ratio, at_least=1),
    )
    return Objective(fn, reduction="token_mean", scope="token", zero_at_ties=True)


@dataclass(frozen=True)
class ScoreCentering:
    """The function of `score_centering`.

    With p the policy, q the sampler and s(v) the gradient of log p(v), the expected weighted score
    is the sum of p(v) s(v) over the ids whose ratio is within bounds. The ids that are not listed
    are taken to share one ratio. Their sum is minus that of the listed ids, because p(v) s(v) sums
    to 0 over the vocabulary. So only the listed ids need scoring.
    """

    low: float
    high: float

    def __call__(self, tokens: Tokens) -> Terms:
        listed, sampler_listed = tokens.extra_logp, tokens.extras.get("sampler_top_logp")
        if tokens.sampler_logp is None or listed is None or sampler_listed is None:
            raise ValueError(
                "score_centering needs sampler_logp, the sampler's most likely ids as extra_ids, "
                "and its log-probabilities of those as extras['sampler_top_logp']"
            )
        if sampler_listed.shape != listed.shape:
            raise ValueError(
                f"extras['sampler_top_logp'] must have {listed.shape[1]} values for each token, as "
                f"extra_ids has, but each token's have the shape {tuple(sampler_listed.shape[1:])}"
            )
        q = listed_logp(tokens, sampler_listed).to(listed.dtype).exp()
        p = listed.detach().exp().masked_fill(q == 0, 0.0)
        # Either mass may be tiny, and a floor on it would move their ratio into the bounds.
        rest = (1 - p.sum(1)).clamp(min=0) / (1 - q.sum(1)).clamp(min=torch.finfo(q.dtype).tiny)
        centre = p * self._within(p / q) - p * self._within(rest)[:, None]

        gap = tokens.logp.detach() - tokens.sampler_logp
        ratio = gap.masked_fill(tokens.sampler_logp.isnan(), 0.0).exp()
        too_low, too_high = ratio < self.low, ratio > self.high
        weight, advantages = ratio.masked_fill(too_low | too_high, 0.0), tokens.advantages
        policy = _score_term(tokens.logp, weight * advantages)
        policy = policy - _score_term(listed, centre * advantages[:, None]).sum(1)
        return Terms(policy, metrics=clip_metrics(too_low, too_high) | {"sampler_mass": q.sum(1)})

    def _within(self, ratio: Tensor) -> Tensor:
        return (ratio >= self.low) & (ratio <= self.high)


def score_centering(*, low: float = 0.5, high: float = 5.0) -> Objective:
    """Score centering: `-A * (w * logp - its expectation under the sampler)`, a mean over tokens.

    The weight w is `exp(logp - sampler_logp)`, or 0 outside the bounds, and carries no gradient.
    Without the second term, dropping those tokens would let a constant advantage move the policy.
    This is the default loss of TRL's `AsyncGRPOTrainer`. It does not read `old_logp`.

    The expectation is estimated from the sampler's K most likely ids at each token; TRL takes 8.
    Pass them as `extra_ids`, and the sampler's log-probabilities of them as
    `extras["sampler_top_logp"]`. Where there are fewer than K, pad the ids with -1; their values
    are ignored. An id that repeats counts once. A token whose `sampler_logp` is NaN has a weight
    of 1.

    Paper: https://arxiv.org/abs/2609.20807

    Args:
        low: the least ratio that is kept, at most 1.
        high: the greatest, at least 1.
    """
    fn = ScoreCentering(
        checks.number("low", low, at_least=0, at_most=1), checks.number("high", high, at_least=1)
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

    Paper: https://arxiv.org/abs/2602.10693
    """
    fn = Vespo(k_pos, lambda_pos, k_neg, lambda_neg)
    return Objective(fn, reduction="token_mean", scope="sequence", zero_at_ties=True)
