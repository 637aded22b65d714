"""Builds the objective that a run's settings describe."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from policyhead import Objective, Terms, Tokens, objectives
from policyhead._loss.objective import Reduction
from policyhead._train import user_code
from policyhead._train.errors import TrainError, reason


class Recipe(NamedTuple):
    """The fields of `Config` that decide the objective. It builds one to check them."""

    objective: str | Objective
    objective_options: Mapping[str, Any]
    advantage_scale: str
    reduction: Reduction | None
    denominator: float | None
    sampler_correction: float | None
    reference: bool
    kl_coef: float
    kl_estimator: str
    kl_options: Mapping[str, Any]
    teacher: str | os.PathLike[str] | None
    teacher_coef: float | None
    teacher_options: Mapping[str, Any]


def build(recipe: Recipe, load: user_code.Loader, *, has_rewards: bool) -> Objective:
    """The objective that the recipe names, with all that its other settings add."""
    about = "objective"
    try:
        objective = user_code.objective(recipe.objective, recipe.objective_options, load)
        if recipe.sampler_correction is not None:
            about = "sampler_correction"
            objective = objectives.with_sampler_correction(
                objective, high=recipe.sampler_correction
            )
        if recipe.reference:
            about = "the KL"
            objective = objectives.with_kl(
                objective, recipe.kl_coef, estimator=recipe.kl_estimator, **recipe.kl_options
            )
        if recipe.teacher_coef is not None:
            about = "teacher_coef"
            objective = objectives.with_teacher(
                objective, recipe.teacher_coef, **recipe.teacher_options
            )
    except TrainError:
        raise
    except (TypeError, ValueError) as error:
        raise TrainError(f"{about}: {reason(error)}") from error
    if objective._divergence and not recipe.teacher:
        raise TrainError("the objective learns from a teacher, but there is none; add --teacher")
    if recipe.teacher and not objective._divergence:
        raise TrainError("the objective ignores teacher; add --teacher-coef or --objective distill")
    if objective.needs_advantages and not has_rewards:
        raise TrainError("the objective learns from rewards, but there is none; add --reward")
    if recipe.advantage_scale != "group" and not objective.needs_advantages:
        raise TrainError("the objective reads no advantages, so it would ignore advantage_scale")
    if recipe.denominator:
        return _divided(objective, recipe.denominator)
    return dataclasses.replace(objective, reduction=recipe.reduction or objective.reduction)


def _divided(objective: Objective, denominator: float) -> Objective:
    """The sum of the objective's token losses over a constant."""

    def fn(tokens: Tokens) -> Terms | Tensor:
        terms = objective.fn(tokens)
        if not isinstance(terms, Terms):
            return terms / denominator
        penalty = None if terms.penalty is None else terms.penalty / denominator
        return dataclasses.replace(terms, policy=terms.policy / denominator, penalty=penalty)

    return dataclasses.replace(objective, fn=fn, reduction="sum")
