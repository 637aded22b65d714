"""Loads `FILE.py:NAME`, and says where a user's code failed."""

import importlib.machinery
import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

from policyhead._train.errors import TrainError, did_you_mean, one_line


def split(spec: str) -> tuple[str, str]:
    """The file and the name, which is empty if there is none. A drive's colon is not the one."""
    file, colon, name = spec.rpartition(":")
    return (file, name) if colon and name.isidentifier() else (spec, "")


def failure(error: BaseException, file: str | None) -> str:
    """The exception, and the last line of `file` that it passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{where}" + (f": {one_line(error)}" if str(error) else "")


def load(setting: str, spec: str) -> Any:
    file, name = split(spec)
    if not name:
        raise TrainError(f"{setting} must look like FILE.py:NAME, got {spec!r}")
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise TrainError(f"{setting}: there is no file {file}")
    # The prefix keeps a file called math.py or trl.py from taking that module's place.
    loader = importlib.machinery.SourceFileLoader(f"_policyhead_{path.stem}", str(path))
    module = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    )
    module.__file__ = loader.path
    sys.modules[loader.name] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    try:
        # Not through the bytecode cache, which misses an edit made within the same second.
        exec(loader.source_to_code(path.read_bytes(), loader.path), vars(module))
    except (Exception, SystemExit) as error:
        raise TrainError(f"{setting}: loading {file} raised {failure(error, str(path))}") from error
    if not hasattr(module, name):
        raise TrainError(f"{setting}: {file} defines no {name}{did_you_mean(name, vars(module))}")
    return getattr(module, name)
