"""Rows of JSON and JSON Lines files, parsed one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from rayquant.calibration import fields
from rayquant.calibration.documents import Record
from rayquant.calibration.readers.data_file import MAX_ROW_CHARACTERS, DataFile
from rayquant.errors import RayquantError

_BLOCK_CHARACTERS = 64 << 10
_OPENING_LINES = ("[", "{", "[{")
_NOT_SPACE = re.compile(r"\S")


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
                yield from (Record(f"{place} row {n},", row) for n, row in enumerate(value, start=1))
            else:
                yield Record(place, value)


def _is_array_of_rows(value: Any, column: str | None) -> bool:
    """Any other list is one row, of ids or of messages."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and fields.has_content(first, column) and not fields.matching(first, fields.ROLES)


def json_records(file: DataFile, column: str | None) -> Iterator[Record]:
    """An array of rows, an object with that array as its `data`, or objects one after another."""
    with file.text() as text:
        reader = _ValueReader(file, text)
        if reader.skip("["):
            yield from _array_items(reader)
        while reader.peek():
            record = reader.value()
            place, value = record.place, record.value
            is_wrapper = isinstance(value, dict) and isinstance(value.get("data"), list)
            if is_wrapper and not fields.has_content(value, column):
                yield from (Record(f"{place} row {n},", row) for n, row in enumerate(value["data"], start=1))
            else:
                yield record


def _array_items(reader: "_ValueReader") -> Iterator[Record]:
    number = 0
    while not reader.skip("]"):
        if number and not reader.skip(","):
            raise RayquantError(f"{reader.place} is not valid JSON (a comma or ']' should follow row {number}).")
        number += 1
        record = reader.value()
        # The line alone says little, as an array is often written on one.
        yield Record(f"{record.place} row {number},", record.value)


class _ValueReader:
    """JSON values from a moving buffer, since `json.load` would read all of a huge array."""

    def __init__(self, file: DataFile, text: TextIO) -> None:
        self._file, self._text, self._decoder = file, text, json.JSONDecoder()
        self._buffer, self._start, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._file.name}, line {self._line},"

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            found = _NOT_SPACE.search(self._buffer, self._start)
            self._advance(found.start() if found else len(self._buffer))
            if found or not self._read_more():
                return found[0] if found else ""

    def skip(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._advance(self._start + 1)
        return is_next

    def value(self) -> Record:
        self.peek()
        value, end = self._decode()
        self._file.check_utf8(self._buffer[self._start : end], self._line)
        record = Record(self.place, value)
        self._advance(end)
        return record

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return self._decoder.raw_decode(self._buffer, self._start)
            # A value that the buffer cuts short looks just like a broken one.
            except json.JSONDecodeError as error:
                is_full = len(self._buffer) - self._start >= MAX_ROW_CHARACTERS
                if not is_full and self._read_more():
                    continue
                self._file.check_utf8(self._buffer[self._start : error.pos + 1], self._line)
                self._advance(error.pos)
                doubt = f", or has a value past the limit of {MAX_ROW_CHARACTERS:,} characters" if is_full else ""
                reason = error.msg.removesuffix(" at").removesuffix(" starting")
                raise RayquantError(f"{self.place} is not valid JSON ({reason}){doubt}.") from None
            except (ValueError, RecursionError):
                raise RayquantError(f"{self.place} is nested too deeply or has too long a number.") from None

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._start, position)
        self._start = position

    def _read_more(self) -> bool:
        # Doubling keeps the repeated attempts at a long value linear in its length.
        held = len(self._buffer) - self._start
        if more := self._text.read(min(max(_BLOCK_CHARACTERS, held), MAX_ROW_CHARACTERS - held)):
            self._buffer, self._start = self._buffer[self._start :] + more, 0
        return bool(more)
