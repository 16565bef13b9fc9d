"""Rows of JSON and JSON Lines files, parsed one at a time."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TextIO

import ijson

from rayquant.calibration import fields
from rayquant.calibration.documents import Record
from rayquant.calibration.readers.data_file import DataFile
from rayquant.errors import RayquantError, first_line

_BLOCK_CHARACTERS = 64 << 10
_MAX_DEPTH = 1000
_OPENING_LINES = ("[", "{", "[{")
_DEPTH_CHANGES = {"start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}
# Python and pandas write these for a field that is missing, though JSON has no such values.
_NOT_FINITE = re.compile(r'(?<=\w":) ?(NaN|-?Infinity)\b')


def json_lines_records(file: DataFile, column: str | None) -> Iterator[Record]:
    """A file that turns out to be one indented JSON document is read as that."""
    is_first = True
    with file.text() as text:
        for number, line in file.numbered_lines(text):
            if line.isspace():
                continue
            if is_first and line.strip() in _OPENING_LINES:
                yield from json_records(file, column)
                return
            is_first = False
            place = f"{file.name}, line {number},"
            try:
                value = json.loads(line)
            except (ValueError, RecursionError):
                raise RayquantError(f"{place} is not valid JSON; each line should hold one whole object.") from None
            if _is_array_of_rows(value, column):
                yield from _numbered(place, value)
            else:
                yield Record(place, value)


def json_records(file: DataFile, column: str | None) -> Iterator[Record]:
    """An array of rows, an object with that array as its `data`, or objects one after another."""
    with file.text() as text:
        for record in _Values(file, text):
            value = record.value
            is_wrapper = isinstance(value, dict) and isinstance(value.get("data"), list)
            if is_wrapper and not fields.has_content(value, column):
                yield from _numbered(record.place, value["data"])
            else:
                yield record


def _is_array_of_rows(value: Any, column: str | None) -> bool:
    """Any other list is one row, of ids or of messages."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and fields.has_content(first, column) and not fields.matching(first, fields.ROLES)


def _numbered(place: str, rows: list[Any]) -> Iterator[Record]:
    return (Record(f"{place} row {number},", row) for number, row in enumerate(rows, start=1))


class _Values:
    """The items of the array that a file begins with, and any values outside that. ijson reads only as far as asked."""

    def __init__(self, file: DataFile, text: TextIO) -> None:
        self._file = file
        self._text = text
        self._line = 1
        self._row_characters = 0

    def __iter__(self) -> Iterator[Record]:
        events = self._events()
        for position, (event, value) in enumerate(events):
            if position > 0 or event != "start_array":
                yield Record(self._place, self._built(event, value, events))
                continue
            for number, (item_event, item) in enumerate(events, start=1):
                if item_event == "end_array":
                    break
                # The line alone says little, as an array is often written on one.
                yield Record(f"{self._place} row {number},", self._built(item_event, item, events))

    @property
    def _place(self) -> str:
        return f"{self._file.name}, line {self._line},"

    def _built(self, event: str, value: Any, events: Iterator[tuple[str, Any]]) -> Any:
        """The value that begins with this event. `ijson.items` would take memory by the square of the depth."""
        builder = ijson.ObjectBuilder()
        depth = 0
        while True:
            builder.event(event, float(value) if type(value) is Decimal else value)
            depth += _DEPTH_CHANGES.get(event, 0)
            if depth > _MAX_DEPTH:
                raise RayquantError(f"{self._place} is nested too deeply.")
            if not depth:
                self._row_characters = 0
                return builder.value
            event, value = next(events)

    def _events(self) -> Iterator[tuple[str, Any]]:
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        is_blank = True
        try:
            for piece in self._pieces():
                is_blank = is_blank and piece.isspace()
                parser.send(_NOT_FINITE.sub("null", piece).encode())
                yield from events
                events.clear()
            if not is_blank:
                parser.close()
            yield from events
        except ijson.JSONError as error:
            # The rows before the error may be all that is wanted.
            yield from events
            raise RayquantError(f"{self._place} is not valid JSON ({first_line(error)}).") from None

    def _pieces(self) -> Iterator[str]:
        """Lines, so that an error can name one. A long line is cut behind commas."""
        rest = ""
        has_ended_line = False
        # Growing pieces keep the time linear, since the parser begins a cut string anew with each.
        while piece := rest + self._text.readline(max(_BLOCK_CHARACTERS, self._row_characters // 2)):
            self._line += has_ended_line
            has_ended_line = piece.endswith("\n")
            end = len(piece) if has_ended_line else (piece.rfind(",") + 1 or len(piece))
            rest = piece[end:]
            self._row_characters += end
            self._file.check_row_size(self._row_characters, self._line)
            self._file.check_utf8(piece[:end], self._line)
            yield piece[:end]
