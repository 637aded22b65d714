"""Objectives that move the policy toward a teacher."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from policyhead._loss.objective import Objective, Terms, Tokens, terms_of
from policyhead._runtime import checks
from policyhead._runtime.divergences import Divergence, Kind
from policyhead.objectives._modified import Modifier, listed_logp, modified, with_penalty

# The mass outside the top k is a difference from 1, with an error of a few 1e-6 in fp32. Moving
# this share there, in both models alike, keeps its relative error to a few thousandths.
_MOVED = 1e-3


def _divergence_of(tokens: Tokens) -> Tensor:
    if tokens.divergence is None:
        raise ValueError("this objective needs a teacher; build it with distill or with_teacher")
    return tokens.divergence


def _distilled(tokens: Tokens) -> Terms:
    divergence = _divergence_of(tokens)
    return Terms(divergence, metrics={"divergence": divergence})


def distill(*, kind: Kind = "reverse_kl", beta: float = 0.5) -> Objective:
    """The exact divergence from a teacher over the whole vocabulary, as a mean over tokens.

    It needs `Batch(teacher=...)` or `forward_backward(teacher=...)`, and no advantages. The
    divergence is the policy term, so corrections and masks scale it. It is reported as
    `divergence`.

    Paper: https://arxiv.org/abs/2306.13649

    Args:
        kind: with student p and teacher q: `"reverse_kl"`, KL(p || q); `"forward_kl"`,
            KL(q || p); or `"jsd"`, `beta * KL(q || m) + (1 - beta) * KL(p || m)`.
        beta: for `"jsd"`, the teacher's share of the mixture m. It lies between 0 and 1.
    """
    return Objective(
        _distilled,
        reduction="token_mean",
        scope="token",
        needs_advantages=False,
        _divergence=Divergence(kind, beta),
    )


@dataclass(frozen=True)
class _WithTeacher(Modifier):
    coef: float

    def __call__(self, tokens: Tokens) -> Terms:
        divergence = _divergence_of(tokens)
        penalty = self.coef * divergence if self.coef else None
        return with_penalty(terms_of(self.inner, tokens), penalty, divergence=divergence)


def with_teacher(
    objective: Objective, coef: float, *, kind: Kind = "reverse_kl", beta: float = 0.5
) -> Objective:
    """Add `coef` times the exact divergence from a teacher, and report it as `divergence`.

    With the reference model as the teacher, this is the KL that `with_kl` only estimates.

    Args:
        objective: what to add it to. Its function may read `Tokens.divergence` too.
        coef: at 0 the divergence is only reported.
        kind: as for `distill`.
        beta: as for `distill`.
    """
    checks.instance("objective", objective, Objective)
    if objective._divergence is not None:
        raise ValueError("this objective has a teacher already, and a call can have only one")
    fn = _WithTeacher(objective.fn, checks.number("coef", coef, at_least=0))
    return replace(
        modified(objective, fn, penalises=bool(coef)), _divergence=Divergence(kind, beta)
    )


@dataclass(frozen=True)
class _TopK:
    divergence: Divergence

    def __call__(self, tokens: Tokens) -> Terms:
        student, teacher = tokens.extra_logp, tokens.extras.get("teacher_top_logp")
        if student is None or teacher is None or teacher.shape != student.shape:
            raise ValueError(
                "distill_top_k needs the teacher's most likely ids as extra_ids, and its "
                "log-probabilities of those, in the same shape, as extras['teacher_top_logp']"
            )
        if tokens._has_support:
            raise ValueError(
                "distill_top_k cannot go with a support, which would renormalise the student's "
                "log-probabilities and not the teacher's"
            )
        teacher, dtype = listed_logp(tokens, teacher), checks.float64_if_supported(student.device)
        listed = student.masked_fill(teacher == -torch.inf, -torch.inf), teacher
        value = self.divergence.differentiable(*(_with_the_rest(x.to(dtype)) for x in listed))
        value, mass = value.to(student.dtype), teacher.exp().sum(1)
        return Terms(value, metrics={"divergence": value, "teacher_mass": mass})


def _with_the_rest(logp: Tensor) -> Tensor:
    """One more column, for all other ids together, after `_MOVED` of the mass has gone there."""
    logp = logp + math.log1p(-_MOVED)
    rest = 1 - logp.exp().sum(1, keepdim=True)
    return torch.cat([logp, rest.clamp(min=_MOVED / 2).log()], 1)  # 16 bits can overshoot by more


def distill_top_k(*, kind: Kind = "reverse_kl", beta: float = 0.5) -> Objective:
    """`distill` for a teacher that is served elsewhere, from its K most likely ids at each token.

    All other ids count as one outcome, and a thousandth of each model's mass is moved to it, since
    rounding would swamp a smaller remainder. The result is a lower bound on the exact divergence,
    and is 0.999 of it when the ids hold all the mass.

    Pass the ids as `extra_ids`, padded with -1, and the teacher's log-probabilities of them as
    `extras["teacher_top_logp"]`; `linear_top_k` gives both. An id that repeats counts once. The
    teacher's mass on the ids is reported as `teacher_mass`. A batch with a `support` raises.

    Args:
        kind: as for `distill`.
        beta: as for `distill`.
    """
    fn = _TopK(Divergence(kind, beta))
    return Objective(fn, reduction="token_mean", scope="token", needs_advantages=False)
