"""Modifiers that multiply into `policy_weights`. None of them changes a denominator or a KL."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._loss.objective import Objective, Terms, Tokens, safe_exp, terms_of
from policyhead._runtime import checks, collectives
from policyhead.objectives._modified import (
    Modifier,
    entropy_of,
    inner_of,
    layers,
    modified,
    reporting,
    token_count,
)
from policyhead.objectives._reinforce import ScoreCentering, Vespo


@dataclass(frozen=True)
class _Reweighing(Modifier):
    def reweighed(self, tokens: Tokens, factor: Tensor, **metrics: Tensor) -> Terms:
        terms = terms_of(self.inner, replace(tokens, policy_weights=tokens.policy_weights * factor))
        return reporting(terms, **metrics)


@dataclass(frozen=True)
class _SamplerCorrection(_Reweighing):
    level: str
    mode: str
    low: float
    high: float

    def __call__(self, tokens: Tokens) -> Terms:
        if tokens.sampler_logp is None:
            raise ValueError("with_sampler_correction needs Batch(sampler_logp=...)")
        gap = (tokens.old_logp - tokens.sampler_logp).masked_fill(tokens.sampler_logp.isnan(), 0.0)
        if self.level != "token":
            gap = (
                tokens.sequence_sum(gap) if self.level == "sequence" else tokens.sequence_mean(gap)
            )
        raw = safe_exp(gap)
        outside = (raw < self.low) | (raw > self.high)
        truncated = self.mode == "truncate"
        weight = raw.clamp(self.low, self.high) if truncated else raw.masked_fill(outside, 0.0)
        return self.reweighed(tokens, weight, sampler_weight=weight, sampler_outside=outside)


def with_sampler_correction(
    objective: Objective,
    *,
    level: Literal["token", "sequence", "geometric"] = "token",
    mode: Literal["truncate", "mask"] = "truncate",
    low: float | None = None,
    high: float | None = 2.0,
) -> Objective:
    """Weigh the policy term by `exp(old_logp - sampler_logp)`, for a sampler that differs.

    A token whose `sampler_logp` is NaN has a ratio of 1, and counts in `sampler_missing`.

    Source: https://fengyao.notion.site/off-policy-rl

    Args:
        objective: what to correct.
        level: the `"token"`'s own ratio, the product over its `"sequence"`, or that product's
            `"geometric"` mean. The product vanishes on long sequences: 1,000 gaps of -0.003 give
            0.05, where the geometric mean is 0.997.
        mode: a weight outside the bounds is moved to the bound (`"truncate"`) or to 0 (`"mask"`).
        low: the lower bound, at most 1.
        high: the upper bound, at least 1.
    """
    inner = inner_of(objective, _SamplerCorrection, "with_sampler_correction")
    checks.choice("level", level, ("token", "sequence", "geometric"))
    checks.choice("mode", mode, ("truncate", "mask"))
    if level == "sequence" and any(isinstance(layer, Vespo) for layer in layers(inner)):
        raise ValueError(
            "vespo multiplies its tokens' weights together, so level='sequence' would count the "
            "product once per token; use level='token'"
        )
    if any(isinstance(layer, ScoreCentering) for layer in layers(inner)):
        raise ValueError("score_centering corrects for the sampler itself; use its low and high")
    lowest = 0.0 if low is None else checks.number("low", low, at_least=0, at_most=1)
    highest = math.inf if high is None else checks.number("high", high, at_least=1)
    fn = _SamplerCorrection(inner, level, mode, lowest, highest)
    return modified(objective, fn, "token" if level == "token" else "sequence")


@dataclass(frozen=True)
class _OffPolicyMask(_Reweighing):
    threshold: float

    def __call__(self, tokens: Tokens) -> Terms:
        sampled = tokens.old_logp if tokens.sampler_logp is None else tokens.sampler_logp
        drift = tokens.sequence_mean(
            (sampled - tokens.logp.detach()).masked_fill(sampled.isnan(), 0)
        )
        dropped = (tokens.advantages < 0) & (drift > self.threshold)
        return self.reweighed(tokens, ~dropped, off_policy_fraction=dropped)


def with_off_policy_mask(objective: Objective, threshold: float) -> Objective:
    """Drop the policy term of a negative-advantage sequence that the policy has moved away from.

    That is one whose mean of `sampler_logp - logp` is above `threshold`. `old_logp` stands in if
    the batch has no `sampler_logp`, and a NaN counts as 0.

    Paper: https://arxiv.org/abs/2512.02556
    """
    inner = inner_of(objective, _OffPolicyMask, "with_off_policy_mask")
    fn = _OffPolicyMask(inner, checks.number("threshold", threshold, at_least=0))
    return modified(objective, fn, "sequence", needs_advantages=True)


@dataclass(frozen=True)
class _TopEntropy(_Reweighing):
    fraction: float

    def __call__(self, tokens: Tokens) -> Terms:
        entropy = entropy_of(tokens).detach()
        group = collectives.resolve(tokens._group, "that share the entropy quantile to Batch")
        pooled = torch.cat(collectives.gather_vectors(entropy, group)).sort().values
        # To reach the interpolated quantile is to reach the next value up.
        rank = ((1 - self.fraction) * (token_count(pooled) - 1) - 1e-9).ceil().clamp(min=0)
        kept = entropy >= F.pad(pooled, (0, 1)).gather(0, rank.long()[None])
        return self.reweighed(tokens, kept, top_entropy_fraction=kept)


def with_top_entropy(objective: Objective, fraction: float) -> Objective:
    """Keep the policy term of only the `fraction` of tokens with the highest entropy.

    The quantile is taken over the current micro-batch on all ranks of `Batch.group`.

    Paper: https://arxiv.org/abs/2506.01939
    """
    inner = inner_of(objective, _TopEntropy, "with_top_entropy")
    fn = _TopEntropy(inner, checks.number("fraction", fraction, above=0, at_most=1))
    return modified(objective, fn, "batch", needs_entropy=True)
