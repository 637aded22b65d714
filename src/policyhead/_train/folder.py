"""The output folder: what is in it, and whether a run may write there."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from policyhead._train import atomic, saved
from policyhead._train.config import Config
from policyhead._train.errors import TrainError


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
        return saved.read(self.record, "settings")["settings"] if self.record.exists() else {}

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
        with atomic.writing(self.path):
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
        with atomic.writing(self.path):
            atomic.remove_leftovers(self.path)
            if config.overwrite:
                ours = (self.final, self.plot, self.tensorboard, *self.checkpoints(), self.metrics)
                for path in filter(Path.exists, ours):
                    atomic.remove(path)
        atomic.write_text(self.record, saved.text(config))
