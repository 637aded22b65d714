"""What an objective is, a function from `Tokens` to `Terms`; and the ratio that most build on."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

import torch
from torch import Tensor

from policyhead._loss.batch import Sequences
from policyhead._runtime import checks, collectives
from policyhead._runtime.divergences import Divergence

Scope = Literal["token", "sequence", "batch"]
Reduction = Literal[
    "token_mean",
    "sequence_mean",
    "fixed_length",
    "sequence_sum",
    "prompt_mean",
    "microbatch_mean",
    "sum",
]
Level = Literal["token", "sequence", "sequence_token"]  # of the importance ratio
LEVELS: tuple[Level, ...] = get_args(Level)
SCOPES: tuple[Scope, ...] = get_args(Scope)  # narrowest first
REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)


class ScopeError(ValueError):
    """An objective summed over sequences where its scope or its batch has none."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Tokens:
    """An objective's argument: the live tokens, flat, with each sequence's tokens together.

    Tensors are `[n]`, and n may be 0. Only `logp`, `entropy`, `extra_logp`, `divergence` and
    `extras` carry gradients.

    Attributes:
        logp: under the policy being trained.
        old_logp: `logp.detach()` if the batch has none.
        ref_logp: None if the batch has none.
        sampler_logp: None if the batch has none. NaN where the sampler gave no value.
        advantages: per token.
        entropy: None unless it was computed.
        extra_logp: `[n, M]`, at the batch's `extra_ids` and 0 at -1; None without them.
        policy_weights: the batch's own (1 by default) times every correction and mask.
        extras: the batch's extras, `[n, ...]`.
        divergence: from the teacher; None unless the objective is under `with_teacher`.
    """

    logp: Tensor
    old_logp: Tensor
    ref_logp: Tensor | None
    sampler_logp: Tensor | None
    advantages: Tensor
    entropy: Tensor | None
    extra_logp: Tensor | None
    policy_weights: Tensor
    extras: Mapping[str, Tensor]
    divergence: Tensor | None = None
    _sequences: Sequences | str = field(repr=False)  # or why there are none
    _group: collectives.Group = field(repr=False)
    _ones: Tensor | None = field(repr=False)  # policy_weights, while nothing has set them
    _extra_ids: Tensor | None = field(default=None, repr=False)
    _has_support: bool = field(default=False, repr=False)

    def _sequences_for(self, x: Tensor) -> Sequences:
        if isinstance(self._sequences, str):
            raise ScopeError(self._sequences)
        if checks.tensor("x", x).shape[:1] != self.logp.shape:
            raise ValueError(
                f"x must have one row per live token, {len(self.logp)}, got {tuple(x.shape)}"
            )
        return self._sequences

    def sequence_sum(self, x: Tensor) -> Tensor:
        """For each token, the sum of `x` over its sequence, on all context-parallel ranks."""
        return self._sequences_for(x).sum(x if x.is_floating_point() else x.to(self.logp.dtype))

    def sequence_mean(self, x: Tensor) -> Tensor:
        """For each token, the mean of `x` over its sequence, on all context-parallel ranks."""
        lengths = self._sequences_for(x).lengths
        return self.sequence_sum(x) / lengths.view(-1, *[1] * (x.dim() - 1))


@dataclass(frozen=True, eq=False)
class Terms:
    """An objective's result, per token. A token's loss is `policy_weights * policy + penalty`.

    Args:
        policy: the term that corrections and masks scale.
        penalty: the term that they do not, such as a KL.
        metrics: per-token values to report. Each is averaged over live tokens, unless its name
            ends in `_max` or `_min`.
        weighted: `policy` has taken `policy_weights` in already, so they are not applied again.
    """

    policy: Tensor
    _: KW_ONLY
    penalty: Tensor | None = None
    metrics: Mapping[str, Tensor] | None = None
    weighted: bool = False


ObjectiveFn = Callable[[Tokens], Terms | Tensor]


@dataclass(frozen=True)
class Objective:
    """A policy loss: a pure function of the live tokens, and how they are to be averaged.

    Args:
        fn: takes `Tokens`; returns `Terms`, or a tensor that is the policy term.
        reduction: the one to pass to `loss_weights`.
        scope: what one token's terms depend on: that `"token"` alone, its `"sequence"`, or the
            whole micro-`"batch"`. A narrower scope lets `linear_policy_loss` work in one pass.
        needs_entropy: `fn` reads `Tokens.entropy`.
        needs_advantages: False lets a batch have none. `Tokens.advantages` is then 0.
        zero_at_ties: a promise that a sequence whose advantages are all 0 gets no gradient, so
            that `forward_backward` may leave out its backward. `check_objective` verifies it.

    Example:
        >>> reinforce = Objective(
        ...     lambda t: -t.advantages * t.logp, reduction="token_mean", scope="token"
        ... )
    """

    fn: ObjectiveFn
    _: KW_ONLY
    reduction: Reduction
    scope: Scope = "batch"
    needs_entropy: bool = False
    needs_advantages: bool = True
    zero_at_ties: bool = False
    _divergence: Divergence | None = field(default=None, repr=False)  # if it needs a teacher

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be callable, got {type(self.fn).__name__}")
        checks.choice("reduction", self.reduction, REDUCTIONS)
        checks.choice("scope", self.scope, SCOPES)
        for name in ("needs_entropy", "needs_advantages", "zero_at_ties"):
            checks.flag(name, getattr(self, name))


def check_advantages(objective: Objective, advantages: object) -> None:
    if objective.needs_advantages and advantages is None:
        raise TypeError(
            "advantages is None, but this objective needs them. For supervised training, use "
            "objectives.cross_entropy()"
        )


def check_teacher(objective: Objective, teacher: object) -> None:
    if teacher is None and objective._divergence is not None:
        raise TypeError("teacher is None, but this objective needs one")
    if teacher is not None and objective._divergence is None:
        raise ValueError(
            "there is a teacher, but this objective would ignore it; use objectives.distill() or "
            "objectives.with_teacher(...)"
        )


def terms_of(fn: ObjectiveFn, tokens: Tokens) -> Terms:
    """Call `fn`, check its result, and apply the policy weights."""
    terms = fn(tokens)
    if isinstance(terms, Tensor):
        terms = Terms(terms)
    if not isinstance(terms, Terms):
        raise TypeError(f"an objective must return Terms or a tensor, got {type(terms).__name__}")
    metrics = terms.metrics or {}
    named = {"policy": terms.policy, **{f"metric {key!r}": x for key, x in metrics.items()}}
    if terms.penalty is not None:
        named["penalty"] = terms.penalty
    for name, value in named.items():
        name = f"the objective's {name}"
        checks.shaped(name, checks.tensor(name, value), tokens.logp.shape, like="tokens.logp")
    policy = terms.policy
    if not terms.weighted and tokens.policy_weights is not tokens._ones:
        # A token that a mask has dropped stays out even if its term overflowed.
        policy = tokens.policy_weights * torch.where(tokens.policy_weights == 0, 0.0, policy)
    return Terms(policy, penalty=terms.penalty, metrics=metrics, weighted=True)


def loss_of(terms: Terms) -> Tensor:
    """Each token's loss, from what `terms_of` returned."""
    return terms.policy if terms.penalty is None else terms.policy + terms.penalty


def log_ratio(tokens: Tokens, level: Level = "token") -> Tensor:
    """Per token; or the sequence's mean; or that mean's value with the token's own gradient.

    Importance ratios are kept as logarithms until the last moment.
    """
    own = tokens.logp - tokens.old_logp
    if level == "token":
        return own
    if level == "sequence":
        return tokens.sequence_mean(own)
    return tokens.sequence_mean(own.detach()) + (own - own.detach())


def largest_exponent(dtype: torch.dtype) -> int:
    """Past this, exp gives inf, and a gradient of 0 through it gives NaN."""
    return math.floor(math.log(torch.finfo(dtype).max))


def safe_exp(x: Tensor) -> Tensor:
    limit = largest_exponent(x.dtype)
    return x.masked_fill(x > limit, limit).exp()  # clamp would give a NaN a gradient of 0


def clip(
    x: Tensor, advantages: Tensor, low: float, high: float, dual: float | None = None
) -> Tensor:
    """PPO's clip: bound a ratio, or its logarithm, on the side where the loss would fall."""
    value = x.detach()
    bounded = torch.where(advantages < 0, value.clamp(low, dual), value.clamp(max=high))
    # One select has a far shorter backward than two clamps, which give a NaN a gradient of 0.
    return torch.where((bounded < value) | (bounded > value), bounded, x)
