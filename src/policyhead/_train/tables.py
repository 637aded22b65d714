"""Reads the rows of a file, a folder or glob of files, or a dataset on the Hub.

`datasets` fetches what is on the Hub and says which files make up a folder's split, and `pyarrow`
reads Parquet and Arrow. JSON and CSV go through Python's own parsers, since those of `datasets`
change values to fit a column's type, so that the answer "007" becomes 7 and "2024-01-01" a
datetime, and cannot say on which line a row stands.
"""

import csv
import functools
import glob
import io
import itertools
import json
import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from policyhead._train.errors import TrainError, listed, note, reason, require
from policyhead._train.values import MAX_NESTING, too_deep

MAX_TEXT_BYTES = 2 << 30
_JSON, _CSV = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".txt")
_ARROW = (".parquet", ".arrow", ".feather")
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
# By a file's first bytes, since a name misleads: pandas writes plain Parquet as `.parquet.gz`.
_METHODS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_HELD_OUT = r"(?<![A-Za-z])(test(ing)?|eval(uation)?|val(id(ation)?)?|dev)(?![A-Za-z])"
_DELIMITERS = "\x1f,;\t|"  # no text holds the first, so it reads a file of one column
_TOTAL = re.compile(r"\W*((grand |sub[ -]?)?totals?|sum)\W*", re.IGNORECASE)
_LETTER = re.compile(r"[^\W\d]")
_SPACE = re.compile(r"\s*")

NumberedRows = Iterator[tuple[int, Any]]


class Shard(NamedTuple):
    rows: Any  # a list, or a table that has `column_names`
    where: Callable[[int], str]  # a row's place, for messages
    digest: str  # changes when the content does


class _ArrowRows:
    """A table's rows, one at a time. A `datasets.Dataset` cannot hold maps or UUIDs."""

    def __init__(self, table: Any) -> None:
        self._table, self.column_names = table, table.column_names

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._table.slice(index, 1).to_pylist()[0]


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


@functools.lru_cache(maxsize=1000, typed=True)  # every row asks again
def plain(name: object) -> str:
    """A column's name as a Python argument: ` Ground Truth` is `ground_truth`."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def is_glob(name: str) -> bool:
    return bool(re.search(r"[*?[]", name))


def read(source: Source) -> list[Shard]:
    if not isinstance(source.location, str):
        _refuse_splits(source, "rows from Python have")
        rows = source.location
        if hasattr(rows, "with_format") and rows.format["type"] != "custom":  # a user's transform
            rows = rows.with_format(None)  # Python's own values, not arrays
        return [Shard(rows, lambda i: f"{source.setting}[{i}]", _digest(source))]
    name = os.path.expanduser(source.location)
    if os.path.isdir(name) or _is_on_the_hub(name):
        return _dataset(name, source)
    files = [name]
    if is_glob(name) and not os.path.exists(name):
        files = sorted(filter(os.path.isfile, glob.glob(name, recursive=True)))
        if not files:
            raise TrainError(f"{source.setting}: no file matches {name}")
    _refuse_splits(source, "a file has")
    return [_file(Path(file), source) for file in files]


def _digest(source: Source) -> str:
    """Of rows from Python. An object's repr may hold its address, so only its type counts."""
    if hasattr(source.location, "column_names"):
        return source.location._fingerprint
    try:
        text = json.dumps(list(source.location), skipkeys=True, default=lambda x: type(x).__name__)
    except RecursionError:
        raise too_deep(source.setting) from None
    except ValueError as error:  # a row that holds itself, or a number of over 4,300 digits
        raise TrainError(f"{source.setting}: {reason(error)}") from None
    return f"{zlib.crc32(text.encode()):08x}"


def _refuse_splits(source: Source, subject: str) -> None:
    if source.dataset_config or source.split:
        raise TrainError(
            f"{source.setting}: {subject} no configs or splits; those are for a folder or a "
            "dataset on the Hub"
        )


def _is_on_the_hub(name: str) -> bool:
    """Whether it looks like `owner/dataset`, and not like a mistyped path."""
    is_file = name.lower().endswith((*_JSON, *_CSV, *_ARROW, *_COMPRESSED))
    has_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    return bool(has_form) and not is_file and not os.path.exists(name.partition("/")[0])


def _dataset(name: str, source: Source) -> list[Shard]:
    require("datasets")
    import datasets

    def chosen(splits: Any) -> Any:
        # A folder of evaluation prompts need not call them `test`.
        if source.setting == "eval_prompts" and source.split is None and len(splits) == 1:
            return next(iter(splits.values()))
        if source.wanted_split not in splits:
            raise ValueError(f"it has no split {source.wanted_split}, only {listed(splits)}")
        return splits[source.wanted_split]

    try:
        if not os.path.isdir(name):
            rows = datasets.load_dataset(name, source.dataset_config, split=source.wanted_split)
        elif any(Path(name, file).exists() for file in ("state.json", "dataset_dict.json")):
            if source.dataset_config:
                raise ValueError("a folder from save_to_disk has no configs")
            rows = datasets.load_from_disk(name)
            rows = chosen(rows if isinstance(rows, dict) else {"train": rows})
        else:
            builder = datasets.load_dataset_builder(os.path.realpath(name), source.dataset_config)
            if source.dataset_config not in (None, *builder.builder_configs):
                raise ValueError(f"it has no config {source.dataset_config}")
            if len(builder.builder_configs) < 2:
                _check_splits(name, builder.config.data_files)
            return [_file(Path(file), source) for file in chosen(builder.config.data_files)]
    except TrainError:
        raise
    except Exception as error:  # the Hub's client and each format's reader raise their own
        raise TrainError(f"cannot load the dataset {name}: {reason(error)}") from error
    return [Shard(rows.with_format(None), lambda i: f"{name}, row {i + 1}", rows._fingerprint)]


def _check_splits(folder: str, splits: dict[str, list[str]]) -> None:
    """In silence, `datasets` passes over files that fit no split, and trains on a `Test.csv`."""
    used = {
        os.path.relpath(x, os.path.realpath(folder)) for files in splits.values() for x in files
    }
    held_out = sorted(x for x in used if re.search(_HELD_OUT, x, re.IGNORECASE))
    if len(splits) == 1 and 0 < len(held_out) < len(used) and not re.search(_HELD_OUT, held_out[0]):
        raise ValueError(
            f"a split's name must be in lower case; rename {held_out[0]}, or use a glob"
        )
    kinds = {*_JSON, *_CSV, *_ARROW} - {".txt"}
    others = set(glob.glob("**", root_dir=folder, recursive=True)) - used
    if left_out := sorted(x for x in others if _format_suffix(Path(x)) in kinds):
        fault = f"no split holds {listed(left_out, 5)}; a glob can name any files"
        formats = {_format_suffix(Path(x)) for x in used}
        card = Path(folder, "README.md")
        is_declared = card.exists() and b"data_files" in card.read_bytes()
        if not is_declared and any(_format_suffix(Path(x)) in formats for x in left_out):
            raise ValueError(fault)
        note(f"{folder}: {fault}")


def _format_suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def _file(path: Path, source: Source) -> Shard:
    suffix = _format_suffix(path)
    data = read_bytes(path, None if suffix in _ARROW else MAX_TEXT_BYTES)
    digest = f"{zlib.crc32(data):08x}"
    if suffix in _ARROW or data.startswith((b"PAR1", b"ARROW1")):
        return _arrow(data, path, digest)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise TrainError(f"{path} is a workbook or an archive; save it as CSV, or unpack it")
    text = decode(data, path)
    unit = "line"
    if suffix in _JSON or (suffix != ".csv" and text.lstrip().startswith(("{", "["))):
        unit, numbered = _json_rows(text, path, source)
    else:
        numbered = list(_csv_rows(text, path, source))
    numbers, rows = [number for number, _ in numbered], [row for _, row in numbered]
    return Shard(rows, lambda i: f"{path}, {unit} {numbers[i]}", digest)


def read_bytes(path: Path, limit: int | None) -> bytes:
    """The file's content, unpacked if it is compressed."""
    import fsspec  # which torch requires

    data = bytearray()
    try:
        size = path.stat().st_size
        with path.open("rb") as raw:
            method = next((x for mark, x in _METHODS.items() if raw.peek().startswith(mark)), None)
            if method == "zstd" and method not in fsspec.available_compressions():
                require("zstandard", extra=None)
            file = fsspec.compression.compr[method](raw, mode="rb")
            while (limit is None or size <= limit) and (block := file.read(1 << 24)):
                data += block
                size = len(data)
    except Exception as error:  # each decompressor has its own
        cause = getattr(error, "strerror", None) or reason(error)
        raise TrainError(f"cannot read {path}: {cause}") from error
    if limit is not None and size > limit:
        raise TrainError(f"{path} holds more than {limit:,} bytes, the most for such a file")
    return bytes(data)


def decode(data: bytes, path: Path) -> str:
    """Unicode text, with every line end as a newline, and with no byte-order marks."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start].decode(error.encoding) + ".").splitlines())
        raise TrainError(
            f"{path}, line {line}: this is not UTF-8, and a guess could garble it; save the file "
            'as UTF-8 (in Excel, "CSV UTF-8")'
        ) from None
    if "\0" in text:
        raise TrainError(f"{path} holds a NUL character, so it is not a text file")
    if re.match(r"\s*```", text):
        raise TrainError(f"{path} starts with a Markdown code fence; delete the lines with ```")
    if "\r" in text:
        text = re.sub("(?<!\r)\r+\n|\r", "\n", text)
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff")  # files joined with `cat` keep theirs


def _arrow(data: bytes, path: Path, digest: str) -> Shard:
    require("pyarrow")
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    try:
        if data.startswith(b"PAR1"):
            table = pq.ParquetFile(pa.BufferReader(data)).read()
        else:
            reader = pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream
            table = reader(data).read_all()
        if twice := repeated(table.column_names):
            raise TrainError(f"{path}: two columns are called {twice}")
        is_filled = pa.chunked_array([pa.repeat(False, len(table))])
        for column in table.flatten().columns:
            is_text = column.type in (pa.string(), pa.large_string())
            has_value = pc.match_substring_regex(column, r"\S") if is_text else column.is_valid()
            is_filled = pc.or_(is_filled, has_value.fill_null(False))
        numbers = pc.indices_nonzero(is_filled).to_numpy()
        if len(numbers) < len(table):
            table = table.filter(is_filled)
        rows: Any = _ArrowRows(table)
        # Only `datasets` knows what its own feature of that name holds.
        if b'"Json"' in (table.schema.metadata or {}).get(b"huggingface", b""):
            require("datasets")
            import datasets

            rows = datasets.Dataset(table, fingerprint=digest)
    except (pa.ArrowException, OSError) as error:
        raise TrainError(f"{path} is not a whole Parquet or Arrow file: {reason(error)}") from error
    return Shard(rows, lambda i: f"{path}, row {numbers[i] + 1}", digest)


def _json_rows(text: str, path: Path, source: Source) -> tuple[str, list[tuple[int, Any]]]:
    """The rows with their numbers, and whether those count lines or rows."""
    start = _after_space(text, 0)
    values = list(_json_values(text, start, path))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, list) and not _is_chat(whole, source):
        return "line", list(_json_values(text, start + 1, path))  # again, for their lines
    if isinstance(whole, dict) and (rows := _rows_within(whole, source)) is not None:
        return "row", list(enumerate(rows, 1))
    return "line", values


def _after_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _json_values(text: str, start: int, path: Path) -> NumberedRows:
    """The values from `start` on, with their lines, up to the end of the text or of its list."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(made := dict(pairs)) < len(pairs):
            key = repeated(key for key, _ in pairs)
            raise TrainError(f"{path}, line {line}: the key {key!r} occurs twice")
        return made

    decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
    ends = ("", "]") if text[start - 1 : start] == "[" else ("",)
    line, counted, at = 1, 0, _after_space(text, start)
    while text[at : at + 1] not in ends:
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # In JSON Lines, an unclosed row comes to light only on a later line.
            if path.suffix.lower() == ".json" or text[at] == "[":
                line = error.lineno
            raise TrainError(f"{path}, line {line}: not JSON: {_json_fault(error)}") from error
        except RecursionError:
            raise too_deep(f"{path}, line {line}") from None
        except TrainError:
            raise
        except ValueError:  # Python's own limit, since longer ones take quadratic time
            raise TrainError(f"{path}, line {line}: a number has more than 4,300 digits") from None
        yield line, value
        at = _after_space(text, end)
        if text.startswith(",", at):
            at = _after_space(text, at + 1)


def _json_fault(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("#", "//", "/*")):
        return "remove the comment"
    if before.endswith(",") and after.startswith(("}", "]")):
        return f"remove the comma before {after[0]}"
    if after.startswith(("'", "\N{LEFT DOUBLE QUOTATION MARK}")):
        return 'text goes between plain double quotation marks (")'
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


def _csv_header(lines: list[str], path: Path, source: Source) -> tuple[int, str]:
    """The header's index and its delimiter. It is the first line that names a prompt column."""

    def records(start: int, stop: int, delimiter: str) -> Iterator[list[str]]:
        rows = csv.reader(lines[start:stop], delimiter=delimiter, skipinitialspace=True)
        return (row for row in rows if any(map(str.strip, row)))

    def cells(index: int, delimiter: str) -> list[str]:
        row = [cell.strip() for cell in next(records(index, index + 1, delimiter), [])]
        return row[: max((i for i, cell in enumerate(row, 1) if cell), default=0)]

    filled = [i for i, line in enumerate(lines[:50]) if re.search(r"\w", line)]
    headers: dict[int, tuple[str, list[str]]] = {}
    for index, delimiter in itertools.product(filled, _DELIMITERS):
        if any(map(source.holds_prompts, names := cells(index, delimiter))):
            headers.setdefault(index, (delimiter, list(map(plain, names))))

    def is_title(index: int, later: int) -> bool:
        """Such as "Prompts", or "Problem,Addition" and a blank line, above another header."""
        own, (delimiter, names) = headers[index][1], headers[later]
        is_next = filled.index(later) == filled.index(index) + 1
        if own == ["prompt"] and not (is_next and "prompt" in names):
            return False
        if any(line.count('"') % 2 for line in lines[index:later]):  # it may be within a cell
            return False
        is_set_off = later - 1 not in filled and source.rank(names) < source.rank(own)
        if len(names) == 1:
            return is_next and (is_set_off or len(own) == 1)
        below = [len(row) for row in itertools.islice(records(later + 1, len(lines), delimiter), 5)]
        # Right below a title, one row that fits is enough, so that a short one is still reported.
        fits = (max if is_next else min)(below or [0]) >= len(names)
        return fits and (is_set_off or len(names) > len(own))

    for index, (delimiter, _) in headers.items():
        if not any(is_title(index, later) for later in headers if later > index):
            start = index
            while start - 1 in filled and start - 1 not in headers:
                start -= 1
            above, names = cells(start, delimiter) if start < index else [], headers[index][1]
            if 1 < len(names) <= sum(map(bool, above)):
                # That line is as likely the header, and this one a row that holds such a word.
                raise TrainError(
                    f"{source.lacks_prompts(path, above)}. If line {start + 1} is a title, "
                    "put a blank line below it"
                )
            return index, delimiter
    splits = [cells(i, delimiter) for i in filled[:5] for delimiter in _DELIMITERS]
    raise source.lacks_prompts(path, max(splits, key=lambda x: len(x) > 1, default=[]))


def _csv_rows(text: str, path: Path, source: Source) -> NumberedRows:
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), MAX_TEXT_BYTES - 1)))
    lines = io.StringIO(text).readlines()
    start, delimiter = _csv_header(lines, path, source)
    if any(re.search(r"\w", line) and not re.match('"?sep=', line) for line in lines[:start]):
        note(f"{path}: the header is on line {start + 1}; the lines above it are left out")
    spaced = delimiter + " " in lines[start]
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = start + 1
    try:
        header = next(reader)
        # pandas writes its index under no name, and a spreadsheet may add empty columns.
        named = {i: name for i, name in enumerate(header) if name.strip()}
        if twice := repeated(map(plain, named.values())):
            raise TrainError(f"{path}, line {line}: two columns are called {twice}")
        of_prompts = [i for i, name in named.items() if source.holds_prompts(name)]
        width, line = max(named) + 1, start + reader.line_num + 1
        for cells in reader:
            if cells != header and any(map(str.strip, cells)):
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    advice = f"; put a cell that holds {delimiter!r} in quotation marks"
                    raise TrainError(
                        f"{path}, line {line}: {len(cells)} cells, but the header has {width}"
                        + advice * (len(cells) > width)
                    )
                is_titled_total = any(_TOTAL.fullmatch(cells[i]) for i in of_prompts)
                if is_titled_total and sum(bool(_LETTER.search(cells[i])) for i in named) == 1:
                    raise TrainError(
                        f"{path}, line {line} is a row of totals, not a prompt; delete it"
                    )
                yield line, {name: cells[i] for i, name in named.items()}
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise TrainError(
            f"{path}, line {line}: a quotation mark is out of place ({error})"
        ) from error
