"""Tells TRL's trainers and releases apart, and speaks to their users."""

import functools
import inspect
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from policyhead._hf.sharing import Sharing
from policyhead._hf.wrappers import decorators
from policyhead._packing.plan import Packing
from policyhead._runtime import checks

BY_STEP = ("GRPOTrainer", "RLOOTrainer")
_NO_GRAD = torch.no_grad()(lambda: None).__code__.co_filename  # of that decorator's wrapper


def is_trainer(value: object, *names: str) -> bool:
    """By the classes' names, since TRL moves them between modules."""
    bases = type(value).__mro__
    return any(x.__module__.startswith("trl.") and x.__name__ in names for x in bases)


def is_trls(method: Any) -> bool:
    """By where its code lies, and that of its decorators, since `functools.wraps` copies names."""
    files = [getattr(getattr(x, "__code__", None), "co_filename", "") for x in decorators(method)]
    layers = [file for file in files if file != _NO_GRAD]
    package = inspect.getfile(sys.modules["trl"])
    return bool(layers) and all(_is_in_stable_part(file, package) for file in layers)


@functools.cache  # it is asked in every micro-step
def _is_in_stable_part(file: str, package: str) -> bool:
    path, root = Path(file), Path(package).parent
    return path.is_relative_to(root) and "experimental" not in path.relative_to(root).parts


def log_saving(trainer: Any, padded: int, run: int, backpropagated: int | None = None) -> None:
    """Of the tokens that stock TRL would have run, the shares with no forward and no backward."""
    logs = trainer._metrics["train"]
    logs["policyhead/tokens_saved"].append(1 - run / padded)
    if is_trainer(trainer, *BY_STEP):  # the others have no ties, so the two would be equal
        trained = run if backpropagated is None else backpropagated
        logs["policyhead/backward_saved"].append(1 - trained / padded)


def _sums_its_rows(trainer: Any) -> bool:
    """Whether its loss is known to be a sum over a batch's rows. A router loss is none."""
    if not is_trainer(trainer, "SFTTrainer", "DistillationTrainer"):
        return False
    methods = trainer.compute_loss, getattr(type(trainer), "_compute_loss", trainer.compute_loss)
    # Beside an older transformers, TRL sets that function to a string, which is never called.
    has_more = getattr(trainer, "aux_loss_enabled", False) or callable(trainer.compute_loss_func)
    return all(map(is_trls, methods)) and not has_more


def sharing_for(trainer: Any, packing: Packing) -> Sharing:
    # These trainers come here only after a warning that their steps cannot be regrouped.
    warns = not is_trainer(trainer, *BY_STEP)
    return Sharing(
        packing.share, functools.partial(log_saving, trainer), warns, _sums_its_rows(trainer)
    )


def predates_fused_head() -> bool:
    """TRL 1.0 to 1.14, whose GRPO and RLOO trainers take the model's logits."""
    release = tuple(map(int, sys.modules["trl"].__version__.split(".")[:2]))
    return (1, 0) <= release < (1, 15)


def warn(reasons: list[str]) -> None:
    message = f"policyhead leaves a model to TRL's own head: {'; '.join(dict.fromkeys(reasons))}"
    warnings.warn(message, stacklevel=checks.level_of_caller())
