"""The rows of a CSV file, whatever its delimiter."""

import csv
import io
import itertools
import re
from pathlib import Path
from typing import Any

from policyhead._train.errors import TrainError, note
from policyhead._train.tables.columns import Rows, is_prompt_column, plain

_NO_DELIMITER = "\x1f"


def _delimiter(line: str) -> str | None:
    """The one under which this line is a header with a prompt column."""
    for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if any(map(is_prompt_column, cells)):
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


def rows(content: str, path: Path) -> Rows:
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
            yield where, _row(header, cells, delimiter, where)


def _row(header: list[str], cells: list[str], delimiter: str, where: str) -> dict[str, Any]:
    width = max(i for i, name in enumerate(header, 1) if name.strip())
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        advice = f"; put a cell that holds {delimiter!r} in quotation marks" * (len(cells) > width)
        raise TrainError(f"{where}: {len(cells)} cells, but the header has {width}{advice}")
    # pandas writes its index under no name.
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
