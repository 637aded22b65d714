"""Finds the rewards and the objective that settings name, and says where a user's code failed."""

import importlib.machinery
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from policyhead import Objective, objectives
from policyhead._train.errors import TrainError, did_you_mean, listed, reason

# These need a sampler's or a served teacher's most likely ids, which this trainer does not have.
_UNSERVED = ("distill_top_k", "score_centering")
PRESETS = [x for x in objectives.__all__ if not x.startswith("with_") and x not in _UNSERVED]


def split(spec: str) -> tuple[str, str]:
    """The file or module, and the name, which is empty if there is none.

    `trl.rewards.accuracy_reward` means `trl.rewards:accuracy_reward`. A drive's colon, as in
    `C:\\reward.py`, separates nothing.
    """
    source, colon, name = spec.rpartition(":")
    if not colon and _is_module(spec):
        source, colon, name = spec.rpartition(".")
    return (source, name) if colon and name.isidentifier() else (spec, "")


def _is_module(source: str) -> bool:
    is_dotted = all(part.isidentifier() for part in source.split("."))
    return is_dotted and not source.endswith(".py") and not os.path.isfile(source)


def failure(error: BaseException, file: str | None) -> str:
    """The exception, and the last line of `file` that it passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{where}" + (f": {reason(error)}" if str(error) else "")


def _make_importable(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def _run_file(path: Path, taken: Collection[str]) -> ModuleType:
    # The prefix keeps a file called math.py or trl.py from taking that module's place.
    name = f"_policyhead_{path.stem.replace('.', '_')}"
    while name in taken:  # a process pool finds a function by its module's name
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    )
    module.__file__ = loader.path
    sys.modules[loader.name] = module
    _make_importable(str(path.parent))  # so that it can import its neighbours
    # Not through the bytecode cache, which misses an edit made within the same second.
    exec(loader.source_to_code(path.read_bytes(), loader.path), vars(module))
    return module


class Loader:
    """Loads `FILE.py:NAME` or `MODULE:NAME`. A file runs once, however many names it supplies."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def __call__(self, setting: str, spec: str) -> Any:
        source, name = split(spec)
        if not name:
            raise TrainError(f"{setting} must look like FILE.py:NAME or MODULE:NAME, got {spec!r}")
        path = os.path.abspath(os.path.expanduser(source))
        if not (_is_module(source) or os.path.isfile(path)):
            raise TrainError(f"{setting}: there is no file {source}")
        try:
            if _is_module(source):
                _make_importable(os.getcwd())  # as `python -m` does, but a console script does not
                self._modules[path] = importlib.import_module(source)
            elif path not in self._modules:
                taken = [module.__name__ for module in self._modules.values()]
                self._modules[path] = _run_file(Path(path), taken)
            module = self._modules[path]
            if hasattr(module, name):  # a lazy module does its imports only now
                return getattr(module, name)
        except (Exception, SystemExit) as error:
            raise TrainError(
                f"{setting}: loading {source} raised {failure(error, path)}"
            ) from error
        raise TrainError(f"{setting}: {source} defines no {name}{did_you_mean(name, dir(module))}")


def is_users_code(objective: str | Objective) -> bool:
    return isinstance(objective, str) and (":" in objective or objective.endswith(".py"))


def check_options(name: str, function: Any, options: Mapping[str, Any]) -> None:
    known = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    if not takes_any and (unknown := options.keys() - known.keys()):
        raise TrainError(f"{name} has no option {min(unknown)}; it has {listed(known) or 'none'}")


def objective(name: str | Objective, options: Mapping[str, Any], load: Loader) -> Objective:
    """A preset or a user's own, built with `options`."""
    if not isinstance(name, str):
        found = name
    elif is_users_code(name):
        found = load("objective", name)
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
    check_options(str(name), found, options)
    built = found(**options)
    if not isinstance(built, Objective):
        raise TrainError(f"{name} must be an Objective or return one, got {type(built).__name__}")
    return built
