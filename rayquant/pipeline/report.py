"""The Parquet table with a row for each linear and expert projection, and the check rows' results as metadata."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
from pyarrow import parquet
from pydantic import TypeAdapter

from rayquant.events import LinearRecord, Report
from rayquant.pipeline.work_directory import Commit
from rayquant.storage import Folder

REPORT_FILE = "rayquant-report.parquet"
_CHECKS = b"rayquant.checks"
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


def report_of(commits: Sequence[Commit], extras: Sequence[Commit] = ()) -> Report:
    records = tuple(record for commit in (*commits, *extras) for record in commit.records)
    return Report(records, tuple(commit.check for commit in commits if commit.check), commits[-1].scores)


def write_report(out: Folder, report: Report) -> None:
    checks = TypeAdapter(Report).dump_json(replace(report, records=()))
    table = pa.Table.from_pylist([vars(record) for record in report.records], _SCHEMA.with_metadata({_CHECKS: checks}))
    out.create(REPORT_FILE, lambda stream: parquet.write_table(table, stream))


def read_report(out: Folder) -> Report:
    if not out.has(REPORT_FILE):
        return Report((), (), None)
    table = parquet.ParquetFile(pa.BufferReader(out.read(REPORT_FILE))).read()
    checks = TypeAdapter(Report).validate_json(table.schema.metadata[_CHECKS])
    return replace(checks, records=tuple(LinearRecord(**row) for row in table.to_pylist()))
