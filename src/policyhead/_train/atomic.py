"""Writes and deletes files and folders so that whatever has its final name is whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from policyhead._train.errors import TrainError, one_line

_PARTIAL = ".partial-"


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


def remove_leftovers(folder: Path) -> None:
    """What a kill has left under those other names."""
    for path in list(folder.glob(_PARTIAL + "*")):
        _delete(path)
