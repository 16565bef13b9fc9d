"""The Parquet table with a row for each linear and expert projection, and the rest of the report as metadata."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
from pyarrow import parquet
from pydantic import TypeAdapter

from rayquant.errors import RayquantError, first_line
from rayquant.events import LinearRecord, Report
from rayquant.pipeline.state.file_names import REPORT_FILE
from rayquant.pipeline.state.work_directory import Commit
from rayquant.reporting.provenance import Provenance
from rayquant.storage import Folder

_CHECKS = b"rayquant.checks"
_PROVENANCE = b"rayquant.origin"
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
        "solved_tokens": pa.int64(),
    }
)


def report_of(commits: Sequence[Commit], later_seconds: Mapping[str, float], extras: Sequence[Commit] = ()) -> Report:
    """`later_seconds` are those of the tasks that ended after the last commit."""
    records = tuple(record for commit in (*commits, *extras) for record in commit.records)
    seconds = _added_up([*(commit.stage_seconds for commit in commits), later_seconds])
    checks = tuple(commit.check for commit in commits if commit.check)
    scores = commits[-1].scores
    # Only held-out rows, enough for a standard error, give a score.
    published = scores if scores and scores.kl_error is not None else None
    return Report(records, checks, published, seconds)


def _added_up(timings: Sequence[Mapping[str, float]]) -> dict[str, float]:
    sums: defaultdict[str, float] = defaultdict(float)
    for timing in timings:
        for stage, seconds in timing.items():
            sums[stage] += seconds
    return dict(sums)


def encode_report(report: Report, provenance: Provenance) -> bytes:
    metadata = {
        _CHECKS: TypeAdapter(Report).dump_json(replace(report, records=())),
        _PROVENANCE: TypeAdapter(Provenance).dump_json(provenance),
    }
    table = pa.Table.from_pylist([vars(record) for record in report.records], _SCHEMA.with_metadata(metadata))
    stream = pa.BufferOutputStream()
    parquet.write_table(table, stream)
    return bytes(stream.getvalue())


def read_report(out: Folder) -> Report:
    if not out.has(REPORT_FILE):
        return Report((), (), None)
    content = out.read(REPORT_FILE)
    try:
        table = parquet.ParquetFile(pa.BufferReader(content)).read()
        checks = TypeAdapter(Report).validate_json(table.schema.metadata[_CHECKS])
        return replace(checks, records=tuple(LinearRecord(**row) for row in table.to_pylist()))
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise RayquantError(f"{out / REPORT_FILE} cannot be read ({first_line(error)}).") from None


def read_provenance(folder: Folder) -> Provenance | None:
    """None for another tool's checkpoint, or one whose report cannot be read."""
    try:
        metadata = parquet.read_schema(pa.BufferReader(folder.read(REPORT_FILE))).metadata or {}
        return TypeAdapter(Provenance).validate_json(metadata[_PROVENANCE])
    except (FileNotFoundError, KeyError, ValueError):
        return None
