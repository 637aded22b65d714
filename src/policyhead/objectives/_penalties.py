"""Modifiers that add to the penalty, which corrections and masks never scale."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from policyhead._loss.objective import (
    Objective,
    Terms,
    Tokens,
    largest_exponent,
    log_ratio,
    safe_exp,
    terms_of,
)
from policyhead._runtime import checks
from policyhead.objectives._modified import Modifier, entropy_of, inner_of, modified, with_penalty


def _k3(x: Tensor) -> Tensor:
    # The two terms cancel to x**2 / 2 near 0, in the value and in the gradient.
    wide = x.clamp(min=-largest_exponent(x.dtype)).to(checks.float64_if_supported(x.device))
    return ((-wide).expm1() + wide).to(x.dtype)


ESTIMATORS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda x: x,
    "k2": lambda x: x.square() / 2,
    "k3": _k3,
    "abs": Tensor.abs,
}


def _clamped(x: Tensor, bound: float | None) -> Tensor:
    return x if bound is None else x.clamp(-bound, bound)


@dataclass(frozen=True)
class _WithKL(Modifier):
    coef: float
    estimator: str
    ratio: Literal["token", "sequence"] | None
    max_gap: float | None
    max_value: float | None

    def __call__(self, tokens: Tokens) -> Terms:
        terms = terms_of(self.inner, tokens)
        if tokens.ref_logp is None:
            if self.coef:
                raise ValueError("with_kl needs Batch(ref_logp=...), unless its coef is 0")
            return terms
        gap = tokens.logp - tokens.ref_logp
        kl = ESTIMATORS[self.estimator.rstrip("+")](_clamped(gap, self.max_gap))
        if self.ratio is not None:
            kl = kl * safe_exp(log_ratio(tokens, self.ratio))
        kl = _clamped(kl, self.max_value)
        if self.estimator.endswith("+"):
            carrier = ESTIMATORS["k2"](gap)
            kl = kl.detach() + (carrier - carrier.detach())
        return with_penalty(terms, self.coef * kl if self.coef else None, kl=kl)


def with_kl(
    objective: Objective,
    coef: float,
    *,
    estimator: str = "k3",
    ratio: Literal["token", "sequence"] | None = None,
    max_gap: float | None = None,
    max_value: float | None = None,
) -> Objective:
    """Add `coef` times an estimate of the KL from the reference, and report it as `kl`.

    Papers: https://arxiv.org/abs/2402.03300 for k3 in the loss, and
    https://arxiv.org/abs/2512.02556 for `ratio`.

    Args:
        objective: what to add it to.
        coef: at 0 the KL is only reported, and `ref_logp` may be left out.
        estimator: of `x = logp - ref_logp`: `"k1"`, x; `"k2"`, x**2 / 2; `"k3"`, exp(-x) + x - 1;
            `"abs"`. With a `+` after it, the value stays and the gradient is that of an unclamped
            k2 (straight-through).
        ratio: multiplies by the `"token"` or `"sequence"` ratio, unclipped and with its gradient.
            This is the bias correction; with k1 it is the ratio-weighted estimator.
        max_gap: clamps x to within this of 0. Beyond it x has no gradient.
        max_value: clamps the estimate likewise, after `ratio`.
    """
    inner = inner_of(objective, _WithKL, "with_kl")
    coef = checks.number("coef", coef, at_least=0)
    checks.choice("estimator", estimator, [k + plus for plus in ("", "+") for k in ESTIMATORS])
    checks.choice("ratio", ratio, (None, "token", "sequence"))
    if estimator.endswith("+") and ratio is not None:
        raise ValueError(
            f"estimator={estimator!r} replaces the gradient that ratio={ratio!r} corrects; "
            "use one or the other"
        )
    for name, bound in (("max_gap", max_gap), ("max_value", max_value)):
        if bound is not None:
            checks.number(name, bound, above=0)
    fn = _WithKL(inner, coef, estimator, ratio, max_gap, max_value)
    return modified(objective, fn, ratio or "token", penalises=bool(coef))


@dataclass(frozen=True)
class _WithEntropy(Modifier):
    coef: float

    def __call__(self, tokens: Tokens) -> Terms:
        bonus = -self.coef * entropy_of(tokens) if self.coef else None
        return with_penalty(terms_of(self.inner, tokens), bonus)


def with_entropy(objective: Objective, coef: float) -> Objective:
    """Subtract `coef` times each token's entropy, averaged as the rest of the loss is.

    At 0 the entropy is only reported. A negative `coef` makes it a penalty.

    Paper: https://arxiv.org/abs/1602.01783
    """
    inner = inner_of(objective, _WithEntropy, "with_entropy")
    fn = _WithEntropy(inner, checks.number("coef", coef))
    return modified(objective, fn, needs_entropy=True, penalises=bool(coef))
