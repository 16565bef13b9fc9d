"""Rows of Parquet and Arrow files, and of tables in memory."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from rayquant.calibration import fields
from rayquant.calibration.documents import Record
from rayquant.calibration.readers.data_file import BLOCK_BYTES, DataFile

_ARROW_FILE_MAGIC = b"ARROW1"
_BATCH_ROWS = 128


def parquet_records(file: DataFile, column: str | None) -> Iterator[Record]:
    with file.seekable() as stream:
        # With a buffer and no reading ahead, even a row group is read only as far as its rows are used.
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=BLOCK_BYTES, pre_buffer=False)
        columns = _used_columns(table.schema_arrow, column, file.name)
        batches = (
            batch
            for group in range(table.num_row_groups)
            for batch in table.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)
        )
        yield from batch_records(batches, column, file.name)


def arrow_records(file: DataFile, column: str | None) -> Iterator[Record]:
    """Both Arrow formats have the same suffix: Feather's with an index, and the stream that `datasets` saves."""
    with file.stream() as stream:
        is_indexed = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
    with file.seekable() if is_indexed else file.stream() as stream:
        reader = pa.ipc.open_file(stream) if is_indexed else pa.ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_indexed else reader
        yield from batch_records(batches, column, file.name)


def batch_records(batches: Iterable[Any], column: str | None, name: str) -> Iterator[Record]:
    numbers = count(1)
    for batch in batches:
        used = batch.select(_used_columns(batch.schema, column, name))
        for row in _python_rows(used):
            yield Record(f"{name}, row {next(numbers)},", row, is_from_table=True)


def _python_rows(batch: Any) -> Iterator[dict[str, Any]]:
    for start in range(0, len(batch), _BATCH_ROWS):
        yield from batch.slice(start, _BATCH_ROWS).to_pylist()


def _used_columns(schema: Any, column: str | None, name: str) -> list[str]:
    """The others may hold images or embeddings, which are slow to fetch and to convert."""
    content = fields.content_fields(schema.names, column, name)
    return list(dict.fromkeys([*content, *fields.matching(schema.names, fields.COMPANIONS).values()]))
