"""The rows of a JSON Lines, JSON, CSV or Parquet file, each with its place in the file."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from policyhead._train import text
from policyhead._train.errors import TrainError, note, one_line, require

Rows = Iterator[tuple[str, Any]]
PROMPT_COLUMNS = ("prompt", "prompts", "messages")  # the first that a row has is its prompt
_SPACE = re.compile(r"\s*")
_NO_DELIMITER = "\x1f"


def plain(name: str) -> str:
    """A column's name as a Python argument: ` Ground Truth` is `ground_truth`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _is_prompt_column(name: str) -> bool:
    return plain(name) in PROMPT_COLUMNS


def read(path: Path) -> Rows:
    data = text.read_bytes(path)
    suffix = path.suffix.lower()
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return _parquet(data, path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise TrainError(f"{path} is a workbook or an archive; save it as CSV, or unpack it")
    content = text.decode(data, path)
    is_json = suffix in (".json", ".jsonl", ".ndjson") or content.lstrip().startswith(("{", "["))
    return _Json(content, path).rows() if is_json and suffix != ".csv" else _csv(content, path)


def _parquet(data: bytes, path: Path) -> Rows:
    require("pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise TrainError(f"{path} is not a whole Parquet file: {one_line(error)}") from error
    for number, row in enumerate(rows, 1):
        yield f"{path}, row {number}", row


class _Json:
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
        and not any(map(_is_prompt_column, value[0]))
    )


def _rows_within(whole: dict[str, Any]) -> list[Any] | None:
    """The rows of `{"data": [...]}`, or of a table that is saved column by column."""
    column = next((value for name, value in whole.items() if _is_prompt_column(name)), None)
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


def _delimiter(line: str) -> str | None:
    """The one under which this line is a header with a prompt column."""
    for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if any(map(_is_prompt_column, cells)):
            return delimiter
    return None


def _find_header(lines: list[str], path: Path) -> tuple[int, str]:
    """Its line and its delimiter. Of two in a row, the first is a title such as "Prompts"."""
    filled = [(i, _delimiter(x)) for i, x in enumerate(lines[:50]) if re.search(r"\w", x)]
    for (number, delimiter), (_, next_delimiter) in itertools.pairwise([*filled, (0, None)]):
        if delimiter and not next_delimiter:
            return number, delimiter
    first = next((line.strip() for line in lines if line.strip()), "")
    raise TrainError(f"{path} needs a header with a column called prompt; it starts {first!r:.80}")


def _csv(content: str, path: Path) -> Rows:
    if not content.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    lines = io.StringIO(content).readlines()
    start, delimiter = _find_header(lines, path)
    if any(re.search(r"\w", line) and not re.match('"?sep=', line) for line in lines[:start]):
        note(f"{path}: the header is on line {start + 1}; the lines above it are left out")
    spaced = delimiter + " " in lines[start]
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        where = f"{path}, line {start + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise TrainError(f"{where}: a quotation mark is out of place ({error})") from error
        if cells is None:
            return
        if not header:
            header = cells
            names = [plain(name) for name in header if name.strip()]
            if len(set(names)) < len(names):
                raise TrainError(f"{where}: two columns are called {max(names, key=names.count)}")
        elif cells != header and any(cell.strip() for cell in cells):
            yield where, _csv_row(header, cells, delimiter, where)


def _csv_row(header: list[str], cells: list[str], delimiter: str, where: str) -> dict[str, Any]:
    width = max(i for i, name in enumerate(header, 1) if name.strip())
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        advice = f"; put a cell that holds {delimiter!r} in quotation marks" * (len(cells) > width)
        raise TrainError(f"{where}: {len(cells)} cells, but the header has {width}{advice}")
    # pandas writes its index under no name.
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
