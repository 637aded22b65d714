"""The rows of a JSON Lines, JSON, CSV or Parquet file, each with its place in the file."""

from pathlib import Path

from policyhead._train import text
from policyhead._train.errors import TrainError, one_line, require
from policyhead._train.tables import from_csv, from_json
from policyhead._train.tables.columns import Rows


def read(path: Path) -> Rows:
    data = text.read_bytes(path)
    suffix = path.suffix.lower()
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return _parquet(data, path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise TrainError(f"{path} is a workbook or an archive; save it as CSV, or unpack it")
    content = text.decode(data, path)
    is_json = suffix in (".json", ".jsonl", ".ndjson") or content.lstrip().startswith(("{", "["))
    return (from_json if is_json and suffix != ".csv" else from_csv).rows(content, path)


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
