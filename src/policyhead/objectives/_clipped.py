"""PPO's clipped surrogate, and the named losses that differ only in its settings and reduction."""

import math
from dataclasses import dataclass

import torch

from policyhead import _checks
from policyhead._loss.objective import Objective, Reduction, Scope, Terms, Tokens
from policyhead.objectives._ratios import LEVELS, Level, largest_exponent, log_ratio


def clip_metrics(low: torch.Tensor, high: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"clip_low": low, "clip_high": high, "clip_fraction": low | high}


@dataclass(frozen=True)
class Clipped:
    """`-min(r * A, clip(r) * A)`, clipped in log space so that a huge ratio cannot overflow."""

    clip_low: float
    clip_high: float
    dual_clip: float | None = None
    level: Level = "token"

    def __post_init__(self) -> None:
        _checks.number("clip_low", self.clip_low, at_least=0, at_most=1)
        _checks.number("clip_high", self.clip_high, at_least=0)
        if self.dual_clip is not None:
            _checks.number("dual_clip", self.dual_clip, above=1)
        _checks.choice("level", self.level, LEVELS)

    def __call__(self, tokens: Tokens) -> Terms:
        d, advantages = log_ratio(tokens, self.level), tokens.advantages
        low = math.log1p(-self.clip_low) if self.clip_low < 1 else -math.inf
        high = math.log1p(self.clip_high)
        dual = largest_exponent(d.dtype) if self.dual_clip is None else math.log(self.dual_clip)
        negative = advantages < 0
        ratio = torch.where(negative, d.clamp(low, dual), d.clamp(max=high)).exp()
        metrics = clip_metrics(negative & (d < low), (advantages > 0) & (d > high))
        if self.dual_clip is not None:
            metrics["clip_dual"] = negative & (d > dual)
        return Terms(-advantages * ratio, metrics=metrics)

    def reduced_by(self, reduction: Reduction) -> Objective:
        scope: Scope = "token" if self.level == "token" else "sequence"
        return Objective(self, reduction=reduction, scope=scope)


def grpo(
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
    level: Level = "token",
) -> Objective:
    """GRPO: `-min(r * A, clip(r, 1 - clip_low, 1 + clip_high) * A)`, a mean of sequence means.

    Args:
        clip_low: how far the ratio may fall when the advantage is negative.
        clip_high: how far it may rise when the advantage is positive.
        dual_clip: caps the ratio when the advantage is negative. TRL calls this `delta`.
        level: r is the `"token"`'s ratio, or the geometric mean over its `"sequence"`.
            `"sequence_token"` has that mean's value and the token's own gradient.
    """
    return Clipped(clip_low, clip_high, dual_clip, level).reduced_by("sequence_mean")


def dapo(
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    dual_clip: float | None = None,
    level: Level = "token",
) -> Objective:
    """DAPO: `grpo` with a higher upper clip, as a mean over all tokens of the step."""
    return Clipped(clip_low, clip_high, dual_clip, level).reduced_by("token_mean")
