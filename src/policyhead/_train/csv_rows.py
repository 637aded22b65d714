"""The rows of a CSV, with any of the usual delimiters, and perhaps a title above its header."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from policyhead._train import files
from policyhead._train.errors import TrainError, note
from policyhead._train.rows import NumberedRows, Source, plain, repeated

_TOP = 50  # the header is among so many lines
_DELIMITERS = "\x1f,;\t|"  # no text holds the first, so it reads a file of one column
_TOTAL = re.compile(r"\W*((grand |sub[ -]?)?totals?|sum)\W*", re.IGNORECASE)
_LETTER = re.compile(r"[^\W\d]")


def read(lines: Iterator[str], path: Path, source: Source) -> tuple[list[str], NumberedRows]:
    """The columns' names, and the rows with their lines."""
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_PIECE))
    top = list(itertools.islice(lines, _TOP))
    if len(top) < _TOP and not any(map(str.strip, top)):
        return [], iter(())
    start, delimiter = _find_header(top, path, source)
    if any(_is_filled(line) and not re.match('"?sep=', line) for line in top[:start]):
        note(f"{path}: the header is on line {start + 1}; the title above it is left out")
    records = _records(itertools.chain(top[start:], lines), start, delimiter, top[start], path)
    line, header = next(records)
    # pandas writes its index under no name, and a spreadsheet may add empty columns.
    named = {i: name for i, name in enumerate(header) if name.strip()}
    if twice := repeated(map(plain, named.values())):
        raise TrainError(f"{path}, line {line}: two columns are called {twice}")
    of_prompts = [i for i, name in named.items() if source.holds_prompts(name)]
    width = max(named) + 1

    def rows() -> NumberedRows:
        for line, cells in records:
            if cells == header or not any(map(str.strip, cells)):
                continue
            if len(cells) < width or any(map(str.strip, cells[width:])):
                advice = f"; put a cell that holds {delimiter!r} in quotation marks"
                raise TrainError(
                    f"{path}, line {line}: {len(cells)} cells, but the header has {width}"
                    + advice * (len(cells) > width)
                )
            is_titled_total = any(_TOTAL.fullmatch(cells[i]) for i in of_prompts)
            if is_titled_total and sum(bool(_LETTER.search(cells[i])) for i in named) == 1:
                raise TrainError(f"{path}, line {line} is a row of totals, not a prompt; delete it")
            yield line, {name: cells[i] for i, name in named.items()}

    return list(named.values()), rows()


def _records(
    lines: Iterator[str], start: int, delimiter: str, header: str, path: Path
) -> NumberedRows:
    """The cells of each record, with its first line. `start` lines come before `lines`."""
    is_spaced = delimiter + " " in header
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise TrainError(
            f"{path}, line {line}: a quotation mark is out of place ({error})"
        ) from error


def _is_filled(line: str) -> bool:
    return bool(re.search(r"\w", line))


def _cells(line: str, delimiter: str) -> list[str]:
    """Up to the last that is not empty."""
    row = [x.strip() for x in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return row[: max((i for i, cell in enumerate(row, 1) if cell), default=0)]


def _find_header(top: list[str], path: Path, source: Source) -> tuple[int, str]:
    """The index and the delimiter of the first line that names a prompt column.

    Raises if a line above or below it could just as well be the header.
    """
    filled = [i for i, line in enumerate(top) if _is_filled(line)]
    found: dict[int, tuple[str, list[str]]] = {}
    for index, delimiter in itertools.product(filled, _DELIMITERS):
        if any(map(source.holds_prompts, names := _cells(top[index], delimiter))):
            found.setdefault(index, (delimiter, names))
    if not found:
        splits = [_cells(top[i], delimiter) for i in filled[:5] for delimiter in _DELIMITERS]
        raise source.lacks_prompts(path, max(splits, key=lambda x: len(x) > 1, default=[]))
    (index, (delimiter, names)), *others = found.items()
    adjoining = list(itertools.takewhile(filled.__contains__, reversed(range(index))))
    for above in reversed(adjoining):
        # Then this line may be a row that happens to hold such a word.
        if sum(map(bool, cells := _cells(top[above], delimiter))) >= len(names):
            raise TrainError(
                f"{source.lacks_prompts(path, cells)}. If line {above + 1} is a title, put a blank "
                f"line above the header, on line {index + 1}"
            )
    for later, (_, cells) in others:
        is_within_a_cell = sum(line.count('"') for line in top[index:later]) % 2
        # A row may have "question" as its kind. It does not have that word alone as its prompt.
        is_like_a_row = (
            len(cells) <= len(names)
            and later - 1 in filled
            and not any(all(map(source.holds_prompts, x)) for x in zip(names, cells, strict=False))
        )
        if not (cells == names or is_within_a_cell or is_like_a_row):
            raise TrainError(
                f"{path}: line {index + 1} and line {later + 1} both name a prompt column, so "
                "either may be the header; delete the title, or add --prompt-column"
            )
    return index, delimiter
