"""The clipped surrogate, the named losses that differ only in its settings, and its kin."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from policyhead._loss.objective import (
    LEVELS,
    Level,
    Objective,
    Reduction,
    Scope,
    Terms,
    Tokens,
    clip,
    largest_exponent,
    log_ratio,
    safe_exp,
)
from policyhead._runtime import checks


def clipped_sides(x: Tensor, advantages: Tensor, low: float, high: float) -> dict[str, Tensor]:
    return clip_metrics((advantages < 0) & (x < low), (advantages > 0) & (x > high))


def clip_metrics(low: Tensor, high: Tensor) -> dict[str, Tensor]:
    return {"clip_low": low, "clip_high": high, "clip_fraction": low | high}


@dataclass(frozen=True)
class Clipped:
    """`-min(r * A, clip(r) * A)`, clipped in log space so that a huge ratio cannot overflow."""

    clip_low: float
    clip_high: float
    dual_clip: float | None = None
    level: Level = "token"

    def __post_init__(self) -> None:
        checks.number("clip_low", self.clip_low, at_least=0, at_most=1)
        checks.number("clip_high", self.clip_high, at_least=0)
        if self.dual_clip is not None:
            checks.number("dual_clip", self.dual_clip, above=1)
        checks.choice("level", self.level, LEVELS)

    def __call__(self, tokens: Tokens) -> Terms:
        d, advantages = log_ratio(tokens, self.level), tokens.advantages
        low = math.log1p(-self.clip_low) if self.clip_low < 1 else -math.inf
        high = math.log1p(self.clip_high)
        cap, dual = self.caps(high, d.dtype)
        metrics = clipped_sides(d, advantages, low, high)
        if self.dual_clip is not None:
            metrics["clip_dual"] = (advantages < 0) & (d > dual)
        return Terms(-advantages * clip(d, advantages, low, cap, dual).exp(), metrics=metrics)

    def caps(self, high: float, dtype: torch.dtype) -> tuple[float, float]:
        """The largest log-ratio where A >= 0, and where A < 0."""
        return high, largest_exponent(dtype) if self.dual_clip is None else math.log(self.dual_clip)

    def reduced_by(self, reduction: Reduction) -> Objective:
        scope: Scope = "token" if self.level == "token" else "sequence"
        return Objective(self, reduction=reduction, scope=scope, zero_at_ties=True)


def grpo(
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
    level: Level = "token",
) -> Objective:
    """GRPO: `-min(r * A, clip(r, 1 - clip_low, 1 + clip_high) * A)`, a mean of sequence means.

    Paper: https://arxiv.org/abs/2402.03300. The dual clip is from https://arxiv.org/abs/1912.09729.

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
    """DAPO: `grpo` with a higher upper clip, as a mean over all tokens of the step.

    Paper: https://arxiv.org/abs/2503.14476
    """
    return Clipped(clip_low, clip_high, dual_clip, level).reduced_by("token_mean")


def dr_grpo(
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
    level: Level = "token",
) -> Objective:
    """Dr. GRPO: `grpo`, divided by sequences times the `max_length` given to `loss_weights`.

    Paper: https://arxiv.org/abs/2503.20783
    """
    return Clipped(clip_low, clip_high, dual_clip, level).reduced_by("fixed_length")


def bnpo(
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
    level: Level = "token",
) -> Objective:
    """BNPO: `grpo` as a token mean within each micro-batch, so it depends on the split.

    This is the loss that TRL calls so. It leaves out the normalisation of rewards in the paper of
    that name, https://arxiv.org/abs/2506.02864.
    """
    return Clipped(clip_low, clip_high, dual_clip, level).reduced_by("microbatch_mean")


def gspo(
    *,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
    dual_clip: float | None = None,
    level: Level = "sequence",
) -> Objective:
    """GSPO: `grpo` on each sequence's ratio. `level="sequence_token"` gives GSPO-token.

    Paper: https://arxiv.org/abs/2507.18071
    """
    return Clipped(clip_low, clip_high, dual_clip, level).reduced_by("sequence_mean")


def luspo(
    *,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
    dual_clip: float | None = None,
    level: Level = "sequence",
) -> Objective:
    """LUSPO: `gspo`, with each sequence summed over its tokens instead of averaged.

    Paper: https://arxiv.org/abs/2602.05261
    """
    return Clipped(clip_low, clip_high, dual_clip, level).reduced_by("sequence_sum")


def _gmpo(tokens: Tokens, *, low: float, high: float) -> Terms:
    d, advantages = log_ratio(tokens), tokens.advantages
    ratio = safe_exp(tokens.sequence_mean(clip(d, advantages, -low, high)))
    return Terms(-advantages * ratio, metrics=clipped_sides(d, advantages, -low, high))


def gmpo(*, clip_low: float = 0.4, clip_high: float = 0.4) -> Objective:
    """GMPO: `-A` times the geometric mean of a sequence's clipped token ratios.

    The bounds are on the log-ratio: `-clip_low` and `clip_high`.

    Paper: https://arxiv.org/abs/2507.20673
    """
    fn = partial(
        _gmpo,
        low=checks.number("clip_low", clip_low, at_least=0),
        high=checks.number("clip_high", clip_high, at_least=0),
    )
    return Objective(fn, reduction="sequence_mean", scope="sequence", zero_at_ties=True)


def _sapo(tokens: Tokens, *, tau_pos: float, tau_neg: float) -> Tensor:
    tau = torch.full_like(tokens.advantages, tau_neg).masked_fill(tokens.advantages > 0, tau_pos)
    return -tokens.advantages * 4 / tau * torch.sigmoid(tau * (safe_exp(log_ratio(tokens)) - 1))


def sapo(*, tau_pos: float = 1.0, tau_neg: float = 1.05) -> Objective:
    """SAPO, a soft clip: `-A * 4 / tau * sigmoid(tau * (r - 1))`, with tau by the sign of A.

    Paper: https://arxiv.org/abs/2511.20347
    """
    fn = partial(
        _sapo,
        tau_pos=checks.number("tau_pos", tau_pos, above=0),
        tau_neg=checks.number("tau_neg", tau_neg, above=0),
    )
    return Objective(fn, reduction="sequence_mean", scope="token", zero_at_ties=True)
