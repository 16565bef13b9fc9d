"""The Parquet table with a row for each linear and expert projection."""

from collections.abc import Sequence

import pyarrow as pa
from pyarrow import parquet

from rayquant.events import LinearRecord
from rayquant.storage import Folder

REPORT_FILE = "rayquant-report.parquet"
_SCHEMA = pa.schema(
    {
        "layer": pa.int32(),
        "module": pa.string(),
        "expert": pa.int32(),
        "error": pa.float64(),
        "tokens": pa.int64(),
        "kept_tokens": pa.int64(),
        "fallback": pa.string(),
        "seconds": pa.float64(),
        "peak_memory_bytes": pa.int64(),
        "actor": pa.int32(),
    }
)


def write_report(out: Folder, records: Sequence[LinearRecord]) -> None:
    with out.create(REPORT_FILE) as stream:
        parquet.write_table(pa.Table.from_pylist([vars(record) for record in records], _SCHEMA), stream)


def read_report(out: Folder) -> tuple[LinearRecord, ...]:
    if not out.has(REPORT_FILE):
        return ()
    with out.open(REPORT_FILE) as file:
        return tuple(LinearRecord(**row) for row in parquet.ParquetFile(file).read().to_pylist())
