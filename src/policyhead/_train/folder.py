"""The output folder. Whatever has its final name in it is whole."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import filelock

from policyhead._train import user_code
from policyhead._train.config import Config
from policyhead._train.errors import TrainError, one_line
from policyhead._train.objective import is_in_a_file

FORMAT = 1
OBJECT = "<a Python object>"  # stands for a setting that JSON cannot hold
_PARTIAL = ".partial-"
_NOT_SAVED = ("output_dir", "resume", "overwrite")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except TrainError:
        raise
    except Exception as error:  # a full disk is another exception in each writer
        raise TrainError(f"cannot write {path}: {one_line(error)}") from error


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial(path: Path) -> Path:
    """Where to write what `publish` will turn into `path`."""
    return path.with_name(_PARTIAL + path.name)


def publish(path: Path) -> None:
    draft = partial(path)
    for part in (*draft.rglob("*"), draft):
        _flush(part)
    old = _set_aside(path) if path.is_dir() else None
    os.replace(draft, path)
    _flush(path.parent)
    if old:
        _delete(old)


def write_text(path: Path, text: str) -> None:
    with writing(path):
        partial(path).write_text(text, "utf-8")
        publish(path)


def _set_aside(path: Path) -> Path:
    return path.rename(path.with_name(f"{_PARTIAL}old-{path.name}"))


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def remove(path: Path) -> None:
    """By way of another name, so that a kill cannot leave half a checkpoint under this one."""
    _delete(_set_aside(path))


def read_versioned(path: Path, *keys: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text("utf-8"))
        if content["format"] > FORMAT:
            raise TrainError(
                f"{path} has format {content['format']}, but this policyhead reads up to {FORMAT}; "
                "upgrade it"
            )
        return {key: content[key] for key in keys}
    except TrainError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TrainError(
            f"{path} is damaged or not policyhead's ({one_line(error)}); move it away"
        ) from error


def settings_of(config: Config) -> dict[str, Any]:
    """As JSON, with absolute paths."""
    settings = {}
    for name in (field.name for field in fields(config) if field.name not in _NOT_SAVED):
        value = getattr(config, name)
        if (
            name in ("prompts", "eval_prompts", "reward", "objective", "model")
            and value is not None
        ):
            if not isinstance(value, str):
                settings[name] = OBJECT
                continue
            is_code = name == "reward" or (name == "objective" and is_in_a_file(value))
            file = user_code.split(value)[0] if is_code else value
            if (is_code or name != "objective") and (path := Path(file).expanduser()).exists():
                value = str(path.resolve()) + value[len(file) :]
        settings[name] = value
    return json.loads(json.dumps(settings, default=repr))


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.final = self.path / "final"
        self.metrics = self.path / "metrics.jsonl"
        self.plot = self.path / "reward.png"
        self.tensorboard = self.path / "tensorboard"
        self.record = self.path / "policyhead.json"

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = (re.fullmatch(r"checkpoint-(\d+)", p.name) for p in self.path.glob("checkpoint-*"))
        return [self.path / m[0] for m in sorted(filter(None, found), key=lambda m: int(m[1]))]

    def newest(self) -> Path | None:
        return next(reversed(self.checkpoints()), None)

    def settings(self) -> dict[str, Any]:
        """Those that the run was last started with, if any."""
        return read_versioned(self.record, "settings")["settings"] if self.record.exists() else {}

    def _holds_a_run(self) -> bool:
        """One that failed before its first step does not count."""
        if self.checkpoints() or self.final.exists() or self.plot.exists():
            return True
        lines = self.metrics.read_bytes().splitlines() if self.metrics.exists() else []
        return any(not (self.record.exists() and x.startswith(b'{"step": 0,')) for x in lines)

    def check(self, config: Config) -> None:
        """That the run may go here. Changes nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise TrainError(f"output_dir: {self.path} is a file")
        if not self._holds_a_run():
            return
        if not (config.resume or config.overwrite):
            raise TrainError(
                f"{self.path} already holds a run; add --resume to go on with it or --overwrite to "
                "delete it, or choose another --output-dir"
            )
        if config.resume and not self.checkpoints():
            if self.final.exists() or not self.record.exists():
                raise TrainError(f"{self.path} holds results, but no checkpoint to resume from")
        elif Path(config.model).expanduser().resolve() in (
            path.resolve() for path in (self.final, *self.checkpoints())
        ):
            raise TrainError(f"this run would replace its own model, {config.model}; move that")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of the lock however the process ends."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock")
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                raise TrainError(f"another run is writing to {self.path}") from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, config: Config) -> None:
        """The first change to the folder, made once everything has loaded."""
        with writing(self.path):
            for path in list(self.path.glob(_PARTIAL + "*")):
                _delete(path)
            if config.overwrite:
                ours = (self.final, self.plot, self.tensorboard, *self.checkpoints(), self.metrics)
                for path in filter(Path.exists, ours):
                    remove(path)
        record = {"format": FORMAT, "settings": settings_of(config)}
        write_text(self.record, json.dumps(record, indent=2) + "\n")
