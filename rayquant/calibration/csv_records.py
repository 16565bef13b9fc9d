"""Rows of CSV and TSV files.

pyarrow's streaming reader fetches dozens of blocks ahead on a thread of its own, and takes an unclosed quote for the
end of the file. So the start of the file is parsed instead, and twice as much of it whenever the rows run out.
"""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.csv

from rayquant.calibration import fields
from rayquant.calibration.data_file import DataFile
from rayquant.calibration.documents import Record
from rayquant.calibration.table_records import python_rows
from rayquant.errors import RayquantError

MAX_CHARACTERS = 256 << 20
MAX_COLUMNS = 4096
_FIRST_CHARACTERS = 1 << 20
_QUOTED = re.compile(r'"[^"]*"')
# A file of one column is not split at all, so that its commas need no quotes.
_NO_DELIMITER = "\x1f"
# A last line that no text has: it comes out as a row of its own unless a quote is open.
_END = "\0"


def csv_records(file: DataFile, column: str | None) -> Iterator[Record]:
    with file.text() as text:
        rows = _rows(file, text)
        place, names = next(((place, cells) for place, cells in rows if any(map(str.strip, cells))), ("", []))
        if len(names) > MAX_COLUMNS:
            raise RayquantError(f"{file.name} has more than the limit of {MAX_COLUMNS:,} columns.")
        if names:
            fields.content_fields(names, column, f"{place} which is taken for the header,")
        for place, cells in rows:
            yield Record(place, {name: cell or None for name, cell in zip(names, cells, strict=True)})


def _rows(file: DataFile, text: TextIO) -> Iterator[Record]:
    """With the header, and numbered as a spreadsheet shows them."""
    head, next_number, unclosed = "", 1, ""
    while more := text.read(max(_FIRST_CHARACTERS, len(head))):
        if len(head) >= MAX_CHARACTERS:
            raise RayquantError(
                f"{file.name} has too few rows in the {MAX_CHARACTERS:,} characters that are read of a CSV file; "
                "save it as Parquet."
            )
        head, unclosed = head + more + text.readline(MAX_CHARACTERS), ""
        file.check_utf8(head)
        for number, cells in _parsed(head, next_number):
            place, is_ragged = f"{file.name}, row {number},", not isinstance(cells, list)
            last = cells.text if is_ragged else cells[-1]
            if _END in last:
                unclosed = "" if last == _END else place
                break
            if not is_ragged:
                yield Record(place, cells)
            elif last.strip():
                raise RayquantError(
                    f"{place} has {cells.actual_columns} fields, and the header has {cells.expected_columns}."
                )
            next_number = number + 1
    if unclosed:
        raise RayquantError(f"{unclosed} opens a quote that is never closed.")


def _parsed(head: str, first_number: int) -> Iterator[tuple[int, Any]]:
    """From a row on: each one's cells, or pyarrow's account of one that has not as many as the header."""
    blank_lines = head.count("\n", 0, len(head) - len(head.lstrip()))
    lines = head.split("\n", blank_lines)[-1].removesuffix("\n")
    header = _QUOTED.sub("", lines.partition("\n")[0])
    ragged: dict[int, Any] = {}

    def set_aside(row: Any) -> str:
        ragged[blank_lines + row.number] = row
        return "skip"

    content = f"{lines}\n{_END}".encode()
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, autogenerate_column_names=True),
        pyarrow.csv.ParseOptions(
            delimiter=max((_NO_DELIMITER, "\t", ",", ";"), key=header.count),
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        # Or pyarrow would take some texts for numbers, dates or nulls.
        pyarrow.csv.ConvertOptions(column_types={f"f{index}": pa.string() for index in range(MAX_COLUMNS)}),
    )
    first_number = max(first_number, blank_lines + 1)
    rows = python_rows(table.slice(first_number - blank_lines - 1 - sum(number < first_number for number in ragged)))
    for number in count(first_number):
        yield number, ragged[number] if number in ragged else [str(cell) for cell in next(rows).values()]
