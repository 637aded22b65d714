"""Reads a file piece by piece: unpacked as its name says, and decoded as Unicode."""

import contextlib
import importlib
import io
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from policyhead._train.errors import TrainError, reason, require


def _unzstd(file: Any) -> Any:
    """Unlike the `zstandard` package, Arrow objects to a file that is cut short."""
    require("pyarrow")
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


def _with_module(name: str) -> Callable[[Any], Any]:
    """It is imported late, since Python can be built without it."""
    return lambda file: importlib.import_module(name).open(file)


COMPRESSIONS = {
    ".gz": _with_module("gzip"),
    ".bz2": _with_module("bz2"),
    ".xz": _with_module("lzma"),
    ".zst": _unzstd,
}
# What is parsed in one piece takes twelve times its size: a line, or JSON that spans lines.
MAX_PIECE = 200_000_000


def format_suffix(path: Path) -> str:
    """`.csv` for `a.csv` and for `a.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


class Content(io.RawIOBase):
    """A file's unpacked bytes. It is read only once, so a pipe will do."""

    def __init__(self, file: Any, path: Path, limit: int | None) -> None:
        self._file, self._path, self._limit = file, path, limit
        self._size = self._checksum = 0

    @property
    def digest(self) -> str:
        """Of what has been read. Checkpoints hold it, so it is part of their format."""
        return f"{self._checksum:08x}"

    def check_size(self, size: int) -> None:
        if self._limit is not None and size > self._limit:
            raise TrainError(
                f"{self._path} holds more than {self._limit:,} bytes, the most for such a file"
            )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            block = self._file.read(len(buffer))
        except MemoryError:
            raise
        except Exception as error:  # each decompressor has its own
            suffix = self._path.suffix
            hint = f"; if it is not compressed, take {suffix} off its name"
            is_in_doubt = suffix.lower() in COMPRESSIONS and not self._size
            raise TrainError(
                f"cannot read {self._path}: {reason(error)}{hint * is_in_doubt}"
            ) from error
        self._size += len(block)
        self.check_size(self._size)
        self._checksum = zlib.crc32(block, self._checksum)
        buffer[: len(block)] = block
        return len(block)


@contextlib.contextmanager
def opened(path: Path, limit: int | None) -> Iterator["io.BufferedReader[Content]"]:
    unpacked = COMPRESSIONS.get(path.suffix.lower(), lambda file: file)
    try:
        with path.open("rb") as raw:
            content = Content(unpacked(raw), path, limit)
            content.check_size(path.stat().st_size)
            yield io.BufferedReader(content, 1 << 16)
    except OSError as error:
        raise TrainError(f"cannot read {path}: {error.strerror or reason(error)}") from error
    except MemoryError:
        raise TrainError(
            f"{path} does not fit in memory; use fewer rows, or a folder from `datasets`' "
            "save_to_disk, which stays on the disk"
        ) from None


def lines(file: "io.BufferedReader[Content]", path: Path) -> Iterator[str]:
    """The lines of a text, with every line end as a newline, and with no byte-order marks."""
    start = file.peek()
    encoding = json.detect_encoding(start)
    before, nul, _ = start[:1000].decode(encoding, "ignore").partition("\0")
    if nul:  # found first, since a file that is not text would also fail to decode
        raise _not_text(path, 1 + before.count("\n"))
    text, count, has_begun = io.TextIOWrapper(file, encoding, newline=None), 0, False
    try:
        while line := text.readline(MAX_PIECE + 1):
            count += 1
            if len(line) > MAX_PIECE:
                raise too_large(f"{path}, line {count}")
            if "\0" in line:
                raise _not_text(path, count)
            line = line.lstrip("\ufeff")  # files that were joined with `cat` keep theirs
            if not has_begun and line.lstrip().startswith("```"):
                raise TrainError(
                    f"{path} starts with a Markdown code fence; delete the lines with ```"
                )
            has_begun = has_begun or bool(line.strip())
            yield line
    except UnicodeDecodeError as error:  # in the block that follows the last whole line
        before = error.object[: error.start].decode(error.encoding, "replace") + "."
        raise TrainError(
            f"{path}, line {count + len(before.encode().splitlines())}: this is not UTF-8, and a "
            'guess could garble it; save the file as UTF-8 (in Excel, "CSV UTF-8")'
        ) from None


def _not_text(path: Path, line: int) -> TrainError:
    return TrainError(
        f"{path}, line {line} holds a NUL character; remove it. If this is not a text file, save a "
        "workbook as CSV, unpack an archive, or end a compressed file's name with its method: "
        + ", ".join(COMPRESSIONS)
    )


def too_large(where: object) -> TrainError:
    return TrainError(
        f"{where}: a line, or JSON that spans lines, may hold at most {MAX_PIECE:,} characters; "
        "save the rows as JSON Lines, as `jq -c '.[]'` does"
    )
