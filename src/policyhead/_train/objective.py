"""The objective that a config describes."""

import dataclasses
import inspect
from typing import TYPE_CHECKING

from policyhead import Objective, objectives
from policyhead._train import user_code
from policyhead._train.errors import TrainError, did_you_mean, one_line

if TYPE_CHECKING:
    from policyhead._train.config import Config

# Score centering needs the sampler's most likely ids, which this trainer does not keep.
PRESETS = [x for x in objectives.__all__ if not x.startswith("with_") and x != "score_centering"]


def is_in_a_file(objective: str | Objective) -> bool:
    return isinstance(objective, str) and (":" in objective or objective.endswith(".py"))


def _base(config: "Config") -> Objective:
    name, options = config.objective, config.objective_options
    if not isinstance(name, str):
        found = name
    elif is_in_a_file(name):
        found = user_code.load("objective", name)
    elif name in PRESETS:
        found = getattr(objectives, name)
    else:
        raise TrainError(
            f"unknown objective {name!r}{did_you_mean(name.lower(), PRESETS)}; use one of "
            f"{', '.join(PRESETS)}, or FILE.py:NAME"
        )
    if isinstance(found, Objective):
        if options:
            raise TrainError("objective_options cannot change an Objective that is already built")
        return found
    known = inspect.signature(found).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        for option in options.keys() - known.keys():
            raise TrainError(f"{name} has no option {option}; it has {', '.join(known) or 'none'}")
    built = found(**options)
    if not isinstance(built, Objective):
        raise TrainError(f"{name} must be an Objective or return one, got {type(built).__name__}")
    return built


def build(config: "Config") -> Objective:
    about = "objective"
    try:
        objective = _base(config)
        if config.sampler_correction is not None:
            about = "sampler_correction"
            objective = objectives.with_sampler_correction(
                objective, high=config.sampler_correction
            )
        if config.reference:
            about = "the KL"
            objective = objectives.with_kl(objective, config.kl_coef, estimator=config.kl_estimator)
    except TrainError:
        raise
    except (TypeError, ValueError) as error:
        raise TrainError(f"{about}: {one_line(error)}") from error
    reduction = "sum" if config.denominator else config.reduction or objective.reduction
    return dataclasses.replace(objective, reduction=reduction)
