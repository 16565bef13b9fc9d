"""Rows of CSV and TSV files."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, count
from typing import TextIO

from rayquant.calibration import fields
from rayquant.calibration.documents import Record
from rayquant.calibration.readers.data_file import MAX_ROW_CHARACTERS, DataFile
from rayquant.errors import RayquantError

MAX_COLUMNS = 4096
_MOST_TITLE_LINES = 10
_QUOTED = re.compile(r'"[^"]*"')
# A file of one column is not split at all, so that its commas need no quotes. No text has this character.
_NO_DELIMITER = "\0"
_DELIMITERS = (_NO_DELIMITER, "\t", ",", ";")


class _Lines:
    """A file's lines for the csv module, which has no limit on a row and takes an unclosed quote for the end."""

    def __init__(self, file: DataFile, text: TextIO) -> None:
        self._file = file
        self._lines = file.numbered_lines(text)
        self.row_characters = 0
        self.have_ended = False

    def __iter__(self) -> Iterator[str]:
        for number, line in self._lines:
            self.row_characters += len(line)
            self._file.check_row_size(self.row_characters, number)
            yield line
        self.have_ended = True


def csv_records(file: DataFile, column: str | None, keep_spaces: bool = False) -> Iterator[Record]:
    """If the header has a space behind each delimiter, spaces there are no content, unless one is to `keep_spaces`."""
    # The module's one limit is for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with file.text() as text:
        lines = _Lines(file, text)
        header_number, header = _header(file, lines, column)
        if not header:
            return
        delimiter = _delimiter(header)
        is_spaced = 0 < header.count(delimiter) == header.count(f"{delimiter} ")
        reader = csv.reader(chain([header], lines), delimiter=delimiter, skipinitialspace=is_spaced and not keep_spaces)
        names: list[str] = []
        # Rows are numbered as a spreadsheet shows them.
        for number, cells in zip(count(header_number), reader):
            place = f"{file.name}, row {number},"
            lines.row_characters = 0
            if not names:
                names = cells
                fields.content_fields(names, column, f"{place} which is taken for the header,")
            elif lines.have_ended:
                raise RayquantError(f"{place} opens a quote that is never closed.")
            elif len(cells) == len(names):
                yield Record(place, {name: cell or None for name, cell in zip(names, cells, strict=True)})
            elif any(map(str.strip, cells)):
                found = "1 field" if len(cells) == 1 else f"{len(cells)} fields"
                raise RayquantError(f"{place} has {found}, and the header has {len(names)}.")


def _header(file: DataFile, lines: _Lines, column: str | None) -> tuple[int, str]:
    """The header's line and its number. Blank lines, and titles of one cell, may come before it."""
    titles: list[tuple[int, str]] = []
    for number, line in enumerate(lines, start=1):
        lines.row_characters = 0
        delimiter = _delimiter(line)
        if _QUOTED.sub("", line).count(delimiter) >= MAX_COLUMNS:
            raise RayquantError(f"{file.name} has more than the limit of {MAX_COLUMNS:,} columns.")
        names = next(csv.reader([line], delimiter=delimiter))
        filled = sum(bool(name.strip()) for name in names)
        if fields.has_content(names, column) or (filled > 1 and not titles):
            return number, line
        if filled:
            titles.append((number, line))
        if filled > 1 or len(titles) > _MOST_TITLE_LINES:
            break
    return titles[0] if titles else (0, "")


def _delimiter(header: str) -> str:
    return max(_DELIMITERS, key=_QUOTED.sub("", header).count)
