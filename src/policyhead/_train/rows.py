"""What every reader of prompts is given, and what it gives back."""

import functools
import marshal
import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from policyhead._train.errors import TrainError, listed
from policyhead._train.values import MAX_NESTING

MAX_COLUMNS = 1000

NumberedRows = Iterator[tuple[int, Any]]


class Shard(NamedTuple):
    """The rows of one file or dataset, less the blank ones."""

    rows: Any  # it has a length, and gives a row for an index
    columns: Collection[Any]
    where: Callable[[int], str]  # a row's place, for messages
    digest: str  # changes when the content does
    is_table: bool = False  # if so, every mapping in a column has the keys of all of them


class PackedRows:
    """A text file's rows, in about the file's size. As objects they take nine times as much."""

    def __init__(self, header: Sequence[str] | None = None) -> None:
        """With a `header`, only each row's values are kept, as in a CSV."""
        self._header, self._data, self._ends = header, bytearray(), array("Q", [0])

    def append(self, number: int, row: Any) -> None:
        self._data += marshal.dumps((number, tuple(row.values()) if self._header else row))
        self._ends.append(len(self._data))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def _entry(self, index: int) -> tuple[int, Any]:
        return marshal.loads(self._data[self._ends[index] : self._ends[index + 1]])

    def number(self, index: int) -> int:
        """The row's line in its file, or its place in the file's list."""
        return self._entry(index)[0]

    def __getitem__(self, index: int) -> Any:
        row = self._entry(index)[1]
        return dict(zip(self._header, row, strict=True)) if self._header else row


class Source(NamedTuple):
    """Where rows come from, and what a reader must know to find them."""

    setting: str  # "prompts" or "eval_prompts"
    location: Any
    dataset_config: str | None
    split: str | None
    prompt_columns: Sequence[str]  # they tell a CSV's header from a title, and JSON's shape

    @property
    def wanted_split(self) -> str:
        return self.split or ("train" if self.setting == "prompts" else "test")

    def holds_prompts(self, column: str) -> bool:
        return plain(column) in self.prompt_columns

    def rank(self, columns: Iterable[str]) -> float:
        """Lower for columns that are more surely those of the prompts."""
        found = map(self.prompt_columns.index, filter(self.holds_prompts, map(plain, columns)))
        return min(found, default=math.inf)

    def lacks_prompts(self, where: object, columns: Iterable[object]) -> TrainError:
        return TrainError(
            f"{where}: found no prompt column ({listed(self.prompt_columns)}). The columns are "
            f"{listed(columns)}; name the one with the prompts as --prompt-column"
        )


def is_blank(value: Any) -> bool:
    """pandas has NaN for an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank_row(row: Any, depth: int = 0) -> bool:
    if isinstance(row, Mapping) and depth < MAX_NESTING:
        return all(is_blank_row(value, depth + 1) for value in row.values())
    return is_blank(row)


@functools.lru_cache(maxsize=MAX_COLUMNS, typed=True)  # every row asks again
def plain(name: object) -> str:
    """A column's name as a Python argument: ` Ground Truth` is `ground_truth`."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def filled(rows: Iterable[tuple[int, Any]], columns: dict[Any, None], name: object) -> NumberedRows:
    """The rows that are not blank. Their keys are added to `columns` on the way."""
    for number, row in rows:
        if not is_blank_row(row):
            columns.update(dict.fromkeys(row if isinstance(row, Mapping) else ["prompt"]))
            check_width(columns, name)
            yield number, row


def check_width(columns: Collection[Any], where: object) -> None:
    if len(columns) > MAX_COLUMNS:
        raise TrainError(f"{where}: the rows have more than {MAX_COLUMNS:,} columns")
