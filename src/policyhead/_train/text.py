"""Reads a text file that a person, Windows or a spreadsheet saved."""

import codecs
import re
from pathlib import Path

from policyhead._train.errors import TrainError, note

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TrainError(f"cannot read {path}: {error.strerror}") from error


def _as_western(data: bytes) -> str | None:
    """Excel's plain CSV. Other scripts, and damaged UTF-8, have runs of bytes above ASCII."""
    if re.search(rb"[\x80-\xff]{3}|[\xc2-\xdf][\x80-\xbf]", data):
        return None
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return None


def decode(data: bytes, path: Path) -> str:
    """Without byte-order marks at the start of lines, and with every line end as a newline."""
    marked = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    encoding = marked or "utf-8"
    if not marked and 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        western = None if marked else _as_western(data)
        if western is None:
            raise TrainError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from error
        note(f"{path}, line {line}: not UTF-8, so the file is read as Windows-1252")
        text = western
    if "\0" in text:
        raise TrainError(f"{path} is not a text file")
    text = re.sub("(?m)^\ufeff+", "", re.sub("\r+\n|\r", "\n", text))
    # Pasted from a chat with its code fence, whose lines stay as blank ones.
    fenced = re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text
