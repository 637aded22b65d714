"""Reads the rows of a file, a folder or glob of files, or a dataset on the Hub.

`datasets` fetches what is on the Hub and says which files make up a folder's split, and `pyarrow`
reads Parquet and Arrow. JSON and CSV go through Python's own parsers, since those of `datasets`
change values to fit a column's type, so that the answer "007" becomes 7 and "2024-01-01" a
datetime, and cannot say on which line a row stands.
"""

import glob
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from policyhead._train import csv_rows, files, json_rows
from policyhead._train.errors import TrainError, listed, reason, require
from policyhead._train.rows import PackedRows, Shard, Source, filled, repeated
from policyhead._train.values import too_deep

MAX_TEXT_BYTES = 2 << 30
_JSON, _CSV = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".txt")
_ARROW = (".parquet", ".arrow", ".feather")
_METADATA = {"dataset_info.json", "dataset_infos.json"}  # which `datasets` writes beside the rows
_HELD_OUT = r"(?<![A-Za-z])(test(ing)?|eval(uation)?|val(id(ation)?)?|dev)(?![A-Za-z])"


class _ArrowRows:
    """A table's rows, one at a time. A `datasets.Dataset` cannot hold maps or UUIDs."""

    def __init__(self, table: Any) -> None:
        self._table, self.column_names = table, table.column_names

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._table.slice(index, 1).to_pylist()[0]


def is_glob(name: str) -> bool:
    return bool(re.search(r"[*?[]", name))


def read(source: Source) -> list[Shard]:
    if not isinstance(source.location, str):
        _refuse_splits(source, "rows from Python have")
        return [_from_python(source.location, source.setting)]
    name = os.path.expanduser(source.location)
    if os.path.isdir(name) or _is_on_the_hub(name):
        return _dataset(name, source)
    paths = [name]
    if is_glob(name) and not os.path.exists(name):
        paths = sorted(filter(os.path.isfile, glob.glob(name, recursive=True)))
        if not paths:
            raise TrainError(f"{source.setting}: no file matches {name}")
    _refuse_splits(source, "a file has")
    return [_file(Path(file), source) for file in paths]


def _table(rows: Any, where: Callable[[int], str], digest: str) -> Shard:
    return Shard(rows, rows.column_names, where, digest, is_table=True)


def _from_python(rows: Any, setting: str) -> Shard:
    if hasattr(rows, "column_names"):  # a `datasets.Dataset`
        is_transformed = rows.format["type"] == "custom"
        values = rows if is_transformed else rows.with_format(None)  # Python's own, not arrays
        return _table(values, lambda i: f"{setting}[{i}]", rows._fingerprint)
    try:
        # An object's repr may hold its address, so only its type counts.
        text = json.dumps(list(rows), skipkeys=True, default=lambda x: type(x).__name__)
    except RecursionError:
        raise too_deep(setting) from None
    except ValueError as error:  # a row that holds itself, or a number of over 4,300 digits
        raise TrainError(f"{setting}: {reason(error)}") from None
    columns: dict[Any, None] = {}
    numbers = [number for number, _ in filled(enumerate(rows), columns, setting)]
    kept, digest = [rows[i] for i in numbers], f"{zlib.crc32(text.encode()):08x}"
    return Shard(kept, columns, lambda i: f"{setting}[{numbers[i]}]", digest)


def _refuse_splits(source: Source, subject: str) -> None:
    if source.dataset_config or source.split:
        raise TrainError(
            f"{source.setting}: {subject} no configs or splits; those are for a folder or a "
            "dataset on the Hub"
        )


def _is_on_the_hub(name: str) -> bool:
    """Whether it looks like `owner/dataset`, and not like a mistyped path."""
    is_file = name.lower().endswith((*_JSON, *_CSV, *_ARROW, *files.COMPRESSIONS))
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
    return [_table(rows.with_format(None), lambda i: f"{name}, row {i + 1}", rows._fingerprint)]


def _check_splits(folder: str, splits: dict[str, list[str]]) -> None:
    """In silence, `datasets` passes over files that fit no split, and trains on a `Test.csv`."""
    used = {
        os.path.relpath(x, os.path.realpath(folder)) for paths in splits.values() for x in paths
    }
    held_out = sorted(x for x in used if re.search(_HELD_OUT, x, re.IGNORECASE))
    if len(splits) == 1 and 0 < len(held_out) < len(used) and not re.search(_HELD_OUT, held_out[0]):
        raise ValueError(
            f"a split's name must be in lower case; rename {held_out[0]}, or use a glob"
        )
    card = Path(folder, "README.md")
    if card.exists() and b"data_files" in card.read_bytes():  # it says which files count
        return
    # A text file is rows only among its like. Beside others it is a licence, or notes.
    kinds = {*_JSON, *_CSV, *_ARROW} - {".txt"} | {files.format_suffix(Path(x)) for x in used}
    others = set(glob.glob("**", root_dir=folder, recursive=True)) - used - _METADATA
    if left_out := sorted(x for x in others if files.format_suffix(Path(x)) in kinds - {""}):
        raise ValueError(
            f"no split holds {listed(left_out, 5)}; move that away, or name the files with a glob"
        )


def _file(path: Path, source: Source) -> Shard:
    suffix = files.format_suffix(path)
    with files.opened(path, None if suffix in _ARROW else MAX_TEXT_BYTES) as file:
        if suffix in _ARROW or file.peek().startswith((b"PAR1", b"ARROW1")):
            return _arrow(file, path)
        lines, top = files.lines(file, path), []
        for line in lines:  # up to the first that is not blank
            top.append(line)
            if line.strip():
                break
        is_like_json = any(line.lstrip().startswith(("{", "[")) for line in top)
        lines, header, unit = itertools.chain(top, lines), None, "line"
        if suffix in _JSON or (suffix != ".csv" and is_like_json):
            unit, numbered = json_rows.read(lines, path, source)
        else:
            header, numbered = csv_rows.read(lines, path, source)
        rows = PackedRows(header)
        columns: dict[Any, None] = {}
        for number, row in filled(numbered, columns, path):
            try:
                rows.append(number, row)
            except ValueError:  # later releases of Python parse deeper than they can pack
                raise too_deep(f"{path}, {unit} {number}") from None
        return Shard(rows, columns, lambda i: f"{path}, {unit} {rows.number(i)}", file.raw.digest)


def _arrow(file: "io.BufferedReader[files.Content]", path: Path) -> Shard:
    require("pyarrow")
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    data = bytearray()
    while block := file.read(1 << 24):
        data += block
    digest = file.raw.digest
    try:
        if data.startswith(b"PAR1"):
            table = pq.ParquetFile(pa.BufferReader(data)).read()
        else:
            reader = pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream
            table = reader(pa.BufferReader(data)).read_all()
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
    except MemoryError:  # Arrow's own is also one of its exceptions
        raise
    except (pa.ArrowException, OSError) as error:
        raise TrainError(f"{path} is not a whole Parquet or Arrow file: {reason(error)}") from error
    return _table(rows, lambda i: f"{path}, row {numbers[i] + 1}", digest)
