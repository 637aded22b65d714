"""How a modifier wraps an objective."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._loss.objective import SCOPES, Objective, ObjectiveFn, Scope, Terms, Tokens
from policyhead._runtime import checks


@dataclass(frozen=True)
class Modifier:
    """An objective's function that calls another one."""

    inner: ObjectiveFn


def layers(fn: ObjectiveFn) -> Iterator[object]:
    """Each modifier from the outside in, then the objective that they modify."""
    yield fn
    if isinstance(fn, Modifier):
        yield from layers(fn.inner)


def inner_of(objective: Objective, kind: type[Modifier], name: str) -> ObjectiveFn:
    """The function for a modifier of this kind to wrap."""
    checks.instance("objective", objective, Objective)
    if any(isinstance(layer, kind) for layer in layers(objective.fn)):
        raise ValueError(f"{name} has been applied to this objective already; apply it once")
    return objective.fn


def modified(
    objective: Objective,
    fn: ObjectiveFn,
    scope: Scope = "token",
    *,
    needs_entropy: bool = False,
    needs_advantages: bool = False,
    penalises: bool = False,
) -> Objective:
    """Return `objective` with `fn` as its function, and with its scope and needs widened.

    A penalty has a gradient whatever the advantage, so it leaves no rollout a tie.
    """
    return replace(
        objective,
        fn=fn,
        scope=max(objective.scope, scope, key=SCOPES.index),
        needs_entropy=objective.needs_entropy or needs_entropy,
        needs_advantages=objective.needs_advantages or needs_advantages,
        zero_at_ties=objective.zero_at_ties and not penalises,
    )


def entropy_of(tokens: Tokens) -> Tensor:
    if tokens.entropy is None:
        raise ValueError("this objective reads the entropy, so it must have needs_entropy=True")
    return tokens.entropy


def token_count(values: Tensor) -> Tensor:
    """As a tensor, since torch.compile cannot branch on the number."""
    return torch.ones_like(values, dtype=checks.float64_if_supported(values.device)).sum()


def reporting(terms: Terms, **metrics: Tensor) -> Terms:
    return replace(terms, metrics={**(terms.metrics or {}), **metrics})


def with_penalty(terms: Terms, penalty: Tensor | None, **metrics: Tensor) -> Terms:
    if terms.penalty is not None:
        penalty = terms.penalty if penalty is None else terms.penalty + penalty
    return reporting(replace(terms, penalty=penalty), **metrics)


def listed_logp(tokens: Tokens, values: Tensor) -> Tensor:
    """Another model's log-probabilities of `extra_ids`, with -inf for padding and unknown ones.

    An id that repeats keeps only its first known value, so a sum counts it once. A server lists
    the token that it drew beside its likeliest, which may hold that token too.
    """
    absent = ~(values > -torch.inf) | checks.marks_unknown(values)
    if tokens._extra_ids is not None:
        ids, order = tokens._extra_ids.long().masked_fill(absent, -1).sort(stable=True)
        dropped = (ids < 0) | (ids == F.pad(ids, (1, 0), value=-1)[:, :-1])
        absent = absent.scatter(1, order, dropped)
    return values.detach().masked_fill(absent, -torch.inf)
