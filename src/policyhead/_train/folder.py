"""The output folder: what is in it, whether a run may write there, and how it is written.

Whatever has its final name is whole. It is written under another name, flushed and renamed, and
it is renamed again before it is deleted. So a kill at any moment leaves a folder that resumes.
"""

import contextlib
import dataclasses
import glob
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from policyhead._train import settings
from policyhead._train.config import Config
from policyhead._train.errors import TrainError, listed, note, reason

REPLICATED = "replicated"  # the layout of one process, and of DDP
_PARTIAL = ".partial-"
_PROGRESS = "checkpoint.json"
# What a checkpoint's tensors mean depends on these.
_FIXED = ("model", "lora_rank", "lora_alpha", "lora_modules", "load_in_4bit")
# A sharded optimizer's state brings its own copies of these back.
_FIXED_IF_SHARDED = ("weight_decay", "decay_biases_and_norms", "fused_adamw", "dtype")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except TrainError:
        raise
    except Exception as error:  # a full disk is another exception in each writer
        raise TrainError(f"cannot write {path}: {reason(error)}") from error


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


def remove(path: Path) -> None:
    _delete(_set_aside(path))


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _set_aside(path: Path) -> Path:
    return path.rename(path.with_name(f"{_PARTIAL}old-{path.name}"))


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _numbered(folder: Path, pattern: str) -> list[tuple[int, Path]]:
    """The paths whose names match, by the step that the pattern's group holds."""
    found = ((re.fullmatch(pattern, path.name, re.ASCII), path) for path in folder.glob("*"))
    return sorted((int(match[1]), path) for match, path in found if match)


def _checksum(path: Path) -> str:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            total = zlib.crc32(block, total)
    return f"{total:08x}"


@dataclass
class Progress:
    """`checkpoint.json`. No random state is needed: every draw follows from the seed and the step.

    The first release wrote only the first three fields, and the defaults stand for its runs.
    """

    step: int = 0
    prompts_seen: int = 0  # those that were skipped too
    layout: str = REPLICATED
    prompts_digest: str = ""
    frozen_towers: bool = False  # whether a vision tower was loaded whole, and left untrained
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)  # CRC-32, by file

    def write(self, checkpoint: Path, config: Config) -> None:
        """Call it last, once the checkpoint's other files are written."""
        files = sorted(filter(Path.is_file, checkpoint.rglob("*")))
        self.checksums = {x.relative_to(checkpoint).as_posix(): _checksum(x) for x in files}
        (checkpoint / _PROGRESS).write_text(settings.saved_text(config, **vars(self)), "utf-8")


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.final = self.path / "final"
        self.metrics = self.path / "metrics.jsonl"
        self.plot = self.path / "reward.png"
        self.samples = self.path / "samples"
        self.tensorboard = self.path / "tensorboard"
        self.record = self.path / "policyhead.json"

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def export(self, step: int) -> Path:
        return self.path / f"export-{step}"

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return [path for _, path in _numbered(self.path, r"checkpoint-(\d+)")]

    def _exports(self) -> list[Path]:
        return [path for _, path in _numbered(self.path, r"export-(\d+)")]

    def _samples(self) -> list[tuple[int, Path]]:
        return _numbered(self.samples, r"(?:step|eval)-(\d{6,})\.(?:md|jsonl)")

    def _results(self) -> list[Path]:
        """All that is here under a name that a run writes, but for the samples."""
        named = (self.final, self.plot, self.tensorboard, *self._exports(), *self.checkpoints())
        return [path for path in (*named, self.metrics) if path.exists()]

    def own_checkpoints(self) -> list[Path]:
        """Other trainers name theirs as we do, but write no such file."""
        return [path for path in self.checkpoints() if (path / _PROGRESS).exists()]

    def newest(self) -> Path | None:
        return next(reversed(self.checkpoints()), None)

    def settings(self) -> dict[str, Any]:
        """Those that the run was last started with, if any. Each checkpoint has a copy."""
        if not (self.record.exists() or self.checkpoints()):
            return {}
        try:
            return settings.read_saved(self.record)["settings"]
        except TrainError as error:
            if isinstance(error, settings.NewerFormat) or not (newest := self.newest()):
                raise
            note(f"{error}, so the settings are those of {newest.name}")
            return self._saved(newest)["settings"]

    def damaged(self, checkpoint: Path, fault: object) -> TrainError:
        """The error for a checkpoint that cannot be resumed, which offers the one before."""
        earlier = self.checkpoints()[:-1]
        advice = "There is no earlier checkpoint, so restore it from a copy"
        if earlier:
            advice = f"Move {checkpoint.name} away to resume from {earlier[-1].name}"
        return TrainError(f"cannot resume from {checkpoint}: {fault}. {advice}")

    def _saved(self, checkpoint: Path) -> dict[str, Any]:
        try:
            return settings.read_saved(checkpoint / _PROGRESS)
        except settings.NewerFormat:
            raise
        except TrainError as error:
            raise self.damaged(checkpoint, error) from error

    def progress(self, checkpoint: Path, config: Config) -> Progress:
        """How far the checkpoint's run had come. Raises unless `config` can go on from there."""
        content, progress = self._saved(checkpoint), Progress()
        for name, default in vars(Progress()).items():
            value = content.get(name, None if name in ("step", "prompts_seen") else default)
            if type(value) is not type(default):
                raise self.damaged(checkpoint, f"{name} in {_PROGRESS} is damaged")
            setattr(progress, name, value)
        if progress.step > config.steps:
            raise TrainError(f"steps is {config.steps}, but {checkpoint} is past that")
        if content["settings"].get("reference") and not any(checkpoint.glob("reference*")):
            raise self.damaged(checkpoint, "reference.safetensors is missing")
        fixed = _FIXED + (_FIXED_IF_SHARDED if progress.layout != REPLICATED else ())
        changes = settings.changes(content["settings"], config)
        for name, (then, now) in changes.items():
            has_moved = name == "model" and os.path.isabs(str(then)) and not os.path.exists(then)
            if name in fixed and not has_moved:
                raise TrainError(f"{checkpoint} has {name} = {then}, so it cannot go on with {now}")
        if changes:
            each = (f"{name} from {then} to {now}" for name, (then, now) in changes.items())
            note(f"changed since {checkpoint}: {'; '.join(each)}")
        return progress

    def verify(self, checkpoint: Path, progress: Progress) -> None:
        for name, checksum in progress.checksums.items():
            try:
                if _checksum(checkpoint / name) != checksum:
                    raise self.damaged(checkpoint, f"{name} is damaged")
            except OSError as error:
                raise self.damaged(checkpoint, f"cannot read {name}: {error.strerror}") from error

    def holds_a_run(self) -> bool:
        """One that failed before its first step does not count."""
        if self.checkpoints() or self._exports() or self.final.exists() or self.plot.exists():
            return True
        lines = self.metrics.read_bytes().splitlines() if self.metrics.exists() else []
        return any(not (self.record.exists() and x.startswith(b'{"step": 0,')) for x in lines)

    def check(self, config: Config) -> None:
        """Raises unless the run may go here. It changes nothing."""
        if os.path.exists(self.path) and not self.path.is_dir():
            raise TrainError(f"output_dir: {self.path} is a file")
        with writing(self.path):
            self._check_ownership(config)
            self._check_inputs(config)
            if not self.holds_a_run():
                return
        if not (config.resume or config.overwrite):
            raise TrainError(
                f"{self.path} already holds a run; add --resume to go on with it or --overwrite to "
                "delete it, or choose another --output-dir"
            )
        has_results = self.final.exists() or not self.record.exists()
        if config.resume and has_results and not self.checkpoints():
            raise TrainError(f"{self.path} holds results, but no checkpoint to resume from")

    def _check_ownership(self, config: Config) -> None:
        own = self.own_checkpoints()
        if self.record.exists() or own:
            # A run that resumes says for itself what is wrong with a checkpoint.
            others = [x for x in self.checkpoints() if x not in own and not config.resume]
        else:
            others = [*self._results(), *(path for _, path in self._samples())]
        if others:
            names = listed([x.relative_to(self.path).as_posix() for x in others], 3)
            raise TrainError(
                f"{self.path} holds {names}, which no run of policyhead has left there and this "
                "one would replace; move that, or choose another --output-dir"
            )

    def _check_inputs(self, config: Config) -> None:
        replaced = {x.resolve() for x in (*self._results(), *(x for _, x in self._samples()))}
        for name in "model", "teacher", "prompts", "eval_prompts":
            if not isinstance(given := getattr(config, name), str):
                continue
            given = os.path.expanduser(given)
            for found in [given] if os.path.exists(given) else glob.glob(given, recursive=True):
                path = Path(found).resolve()
                if path == self.samples.resolve() or replaced.intersection((path, *path.parents)):
                    raise TrainError(f"this run would replace its own {name}, {found}; move that")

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

    def begin(self, config: Config, step: int) -> None:
        """The first change to the folder. It comes once everything has loaded, or later."""
        with writing(self.path):
            for leftover in [*self.path.glob(_PARTIAL + "*"), *self.samples.glob(_PARTIAL + "*")]:
                _delete(leftover)
            if config.overwrite:
                for path in self._results():
                    remove(path)
            for number, path in self._samples():
                if number > step or not step:  # those steps will be run again
                    path.unlink()
        write_text(self.record, settings.saved_text(config))
