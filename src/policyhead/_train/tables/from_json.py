"""The rows of JSON Lines, and of the shapes in which JSON holds a table."""

import json
import re
from pathlib import Path
from typing import Any

from policyhead._train.errors import TrainError
from policyhead._train.tables.columns import Rows, is_prompt_column

_SPACE = re.compile(r"\s*")


def rows(content: str, path: Path) -> Rows:
    return _Reader(content, path).rows()


class _Reader:
    """Values one after another, or one list of them. `json.loads` would not tell their lines."""

    def __init__(self, content: str, path: Path) -> None:
        self.content, self.path = content, path
        self.decoder = json.JSONDecoder(object_pairs_hook=self._object)
        self.at, self.line = 0, 1

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(made := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise TrainError(f"{self.where}: the key {max(keys, key=keys.count)!r} occurs twice")
        return made

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def _move(self, to: int) -> str:
        """Go to the first character from `to` on that is not a space, and return it."""
        space = _SPACE.match(self.content, to)
        to = space.end() if space else to
        self.line += self.content.count("\n", self.at, to)
        self.at = to
        return self.content[to : to + 1]

    def _cause(self, error: json.JSONDecodeError) -> str:
        before, after = self.content[: error.pos].rstrip(), self.content[error.pos :]
        if after.startswith(("#", "//", "/*")):
            return "remove the comment"
        if before.endswith(",") and after.startswith(("}", "]")):
            return f"remove the comma before {after[0]}"
        if after.startswith(("'", "\N{LEFT DOUBLE QUOTATION MARK}")):
            return 'text goes between plain double quotation marks (")'
        return error.msg

    def _values(self, until: str, one_per_line: bool) -> Rows:
        while self._move(self.at) not in (until, ""):
            try:
                value, end = self.decoder.raw_decode(self.content, self.at)
            except json.JSONDecodeError as error:
                # An unclosed row only comes to light on a later line.
                line = self.line if one_per_line else error.lineno
                cause = self._cause(error)
                raise TrainError(f"{self.path}, line {line}: not JSON: {cause}") from error
            yield self.where, value
            if self._move(end) == ",":
                self._move(self.at + 1)

    def rows(self) -> Rows:
        first = self._move(0)
        start, line = self.at, self.line
        values = list(self._values("", self.path.suffix.lower() != ".json" and first != "["))
        if len(values) == 1:
            _, value = values[0]
            if isinstance(value, list) and not _is_chat(value):
                self.at, self.line = start + 1, line
                return self._values("]", False)
            if isinstance(value, dict) and (inner := _rows_within(value)) is not None:
                return ((f"{self.path}, row {i}", row) for i, row in enumerate(inner, 1))
        return iter(values)


def _is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and "role" in value[0]
        and not any(map(is_prompt_column, value[0]))
    )


def _rows_within(whole: dict[str, Any]) -> list[Any] | None:
    """The rows of `{"data": [...]}`, or of a table that is saved column by column."""
    column = next((value for name, value in whole.items() if is_prompt_column(name)), None)
    if isinstance(column, str) or _is_chat(column):
        return None
    if isinstance(column, dict) and all(isinstance(x, dict) for x in whole.values()):
        return [{name: cells.get(i) for name, cells in whole.items()} for i in column]  # pandas
    lists = [value for value in whole.values() if isinstance(value, list)]
    # Texts beside other keys are one row's choices or tests, not its prompts.
    if len(lists) == 1 and (column or len(whole) == 1 or str not in map(type, lists[0])):
        return lists[0]
    if column and len(lists) == len(whole) and len(set(map(len, lists))) == 1:
        return [dict(zip(whole, row, strict=True)) for row in zip(*lists, strict=True)]
    return None
