"""Tells TRL's trainers and releases apart, and speaks to their users."""

import functools
import sys
import warnings
from typing import Any

from policyhead._hf.sharing import Sharing
from policyhead._packing.plan import Packing
from policyhead._runtime import checks

BY_STEP = ("GRPOTrainer", "RLOOTrainer")
_SAVED = "policyhead/tokens_saved"


def is_trainer(value: object, *names: str) -> bool:
    """By the classes' names, since TRL moves them between modules."""
    bases = type(value).__mro__
    return any(x.__module__.startswith("trl.") and x.__name__ in names for x in bases)


def log_saving(trainer: Any, padded: int, run: int) -> None:
    """The share of the tokens that stock TRL would have run, and that were not run."""
    trainer._metrics["train"][_SAVED].append(1 - run / padded)


def sharing_for(trainer: Any, packing: Packing) -> Sharing:
    # These trainers come here only after a warning that their steps cannot be regrouped.
    warns = not is_trainer(trainer, *BY_STEP)
    return Sharing(packing.share, functools.partial(log_saving, trainer), warns)


def predates_fused_head() -> bool:
    """TRL 1.0 to 1.14, whose GRPO and RLOO trainers take the model's logits."""
    release = tuple(map(int, sys.modules["trl"].__version__.split(".")[:2]))
    return (1, 0) <= release < (1, 15)


def warn(reasons: list[str]) -> None:
    message = f"policyhead leaves a model to TRL's own head: {'; '.join(dict.fromkeys(reasons))}"
    warnings.warn(message, stacklevel=checks.level_of_caller())
