"""The rows of JSON Lines, or of one JSON value that holds them.

Names do not tell the two apart, since `datasets` and pandas write JSON Lines as `.json`. A file is
JSON Lines if its first line is a whole value.
"""

import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from policyhead._train import files
from policyhead._train.errors import TrainError
from policyhead._train.rows import NumberedRows, Source, plain, repeated
from policyhead._train.values import too_deep


class _Unfinished(TrainError):
    """The text ends within a value."""


def read(lines: Iterator[str], path: Path, source: Source) -> tuple[str, NumberedRows]:
    """Whether the numbers count lines or rows, and the rows with their numbers."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    number, line = next(numbered, (0, "[]"))
    values = ((number, _line_value(line, path, number)) for number, line in numbered)
    try:
        whole = _line_value(line, path, number)
    except _Unfinished:
        if files.format_suffix(path) in (".jsonl", ".ndjson") and line.startswith('{"'):
            raise  # a row that is not closed
        whole = _value(_joined(itertools.chain([line], lines), path), path, number)
    if second := next(values, None):
        return "line", itertools.chain([(number, whole), second], values)
    if isinstance(whole, list) and not _is_chat(whole, source):
        return "row", enumerate(whole, 1)
    if isinstance(whole, dict) and (rows := _rows_within(whole, source)) is not None:
        return "row", enumerate(rows, 1)
    return "line", iter([(number, whole)])


def _joined(lines: Iterator[str], path: Path) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > files.MAX_PIECE:
            raise files.too_large(path)
    return text.getvalue()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(made := dict(pairs)) < len(pairs):
        raise KeyError(repeated(key for key, _ in pairs))
    return made


_decode = json.JSONDecoder(object_pairs_hook=_without_repeats).decode


def _line_value(line: str, path: Path, number: int) -> Any:
    """Lines that were cut out of a list keep their commas."""
    return _value(line.strip().removesuffix(","), path, number)


def _value(text: str, path: Path, line: int) -> Any:
    """`line` is the one on which the text starts."""
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        kind = _Unfinished if error.pos == len(text) else TrainError
        fault = "it ends before its brackets close" if kind is _Unfinished else _json_fault(error)
        raise kind(f"{path}, line {line + error.lineno - 1}: not JSON: {fault}") from None
    except (KeyError, RecursionError, ValueError) as error:
        where = f"{path}, line {line}" + " or later" * ("\n" in text)
        if isinstance(error, KeyError):
            raise TrainError(f"{where}: the key {error} occurs twice") from None
        if isinstance(error, RecursionError):
            raise too_deep(where) from None
        # Python's own limit, since longer ones take quadratic time.
        raise TrainError(f"{where}: a number has more than 4,300 digits") from None


def _json_fault(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("#", "//", "/*")):
        return "remove the comment"
    if before.endswith(",") and after.startswith(("}", "]")):
        return f"remove the comma before {after[0]}"
    if after.startswith(("'", "\N{LEFT DOUBLE QUOTATION MARK}")):
        return 'text goes between plain double quotation marks (")'
    if error.msg == "Extra data":
        return "more follows the value; put each row on a line of its own, or all in one list"
    if after.startswith("\N{NO-BREAK SPACE}"):
        return "retype the no-break space"
    return error.msg


def _is_chat(value: Any, source: Source) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    is_message = isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())
    return is_message and not any(map(source.holds_prompts, first or ()))


def _rows_within(whole: dict[str, Any], source: Source) -> list[Any] | None:
    """The rows of `{"data": [...]}`, or of a table that is saved column by column.

    None if the object is a row itself.
    """
    by_name = {plain(name): value for name, value in whole.items() if value is not None}
    column = next((by_name[name] for name in source.prompt_columns if name in by_name), None)
    lists = [value for value in whole.values() if isinstance(value, list)]
    first = next(iter(lists[0]), None) if len(lists) == 1 else None
    if isinstance(first, dict) and source.rank(first) < source.rank(whole):
        return lists[0]
    if isinstance(column, str) or _is_chat(column, source):
        return None
    if isinstance(column, dict) and all(isinstance(x, dict) for x in whole.values()):
        return [{name: cells.get(i) for name, cells in whole.items()} for i in column]  # pandas
    # Texts beside other keys are one row's choices or tests, not its prompts.
    if len(lists) == 1 and (column or len(whole) == 1 or str not in map(type, lists[0])):
        return lists[0]
    if column and len(lists) == len(whole) and len(set(map(len, lists))) == 1:
        return [dict(zip(whole, row, strict=True)) for row in zip(*lists, strict=True)]
    return None
