"""One file of data, wherever it lies, as decompressed bytes or as text."""

import io
import lzma
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import IO, Any, TextIO

import pyarrow as pa

from rayquant.calibration.file_kinds import FileKind
from rayquant.errors import RayquantError, first_line

BLOCK_BYTES = 1 << 20
MAX_UNPACKED_BYTES = 8 << 30
MAX_ROW_CHARACTERS = 64 << 20
MAX_TEXT_CHARACTERS = 256 << 20


@dataclass(frozen=True)
class DataFile:
    name: str
    stored_bytes: Callable[[], AbstractContextManager[Any]]

    @property
    def kind(self) -> FileKind:
        return FileKind.of(self.name)

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        """What fails inside the block, in a parser too, is reported as this file's failure."""
        try:
            with self.stored_bytes() as stored:
                if self.kind.codec == "xz":  # pyarrow has no such codec.
                    with lzma.LZMAFile(stored) as unpacked:
                        yield unpacked
                else:
                    yield pa.CompressedInputStream(stored, self.kind.codec) if self.kind.codec else stored
        except (OSError, EOFError, UnicodeDecodeError, lzma.LZMAError, pa.ArrowException) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            raise RayquantError(f"{self.name} cannot be read as {self.kind.format} ({reason}).") from None

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """For formats that keep their index at the end, which a compressed file yields only once it is unpacked."""
        with self.stream() as stream:
            if not self.kind.codec:
                yield stream
                return
            with tempfile.TemporaryFile() as unpacked:
                while block := stream.read(BLOCK_BYTES):
                    unpacked.write(block)
                    if unpacked.tell() > MAX_UNPACKED_BYTES:
                        raise RayquantError(
                            f"{self.name} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB; "
                            "decompress it, so that it can be read in part."
                        )
                yield unpacked

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """Bad bytes are let through, so that `check_utf8` can name their line and ignore those that are not used."""
        with self.stream() as stream:
            yield io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")

    def numbered_lines(self, text: TextIO) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            self.check_row_size(len(line), number)
            self.check_utf8(line, number)
            yield number, line

    def check_row_size(self, characters: int, line_number: int) -> None:
        if characters > MAX_ROW_CHARACTERS:
            raise RayquantError(
                f"{self.name}, line {line_number}, is longer than the limit of {MAX_ROW_CHARACTERS:,} characters "
                "for a row."
            )

    def check_utf8(self, text: str, first_line_number: int = 1) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            line = first_line_number + text.count("\n", 0, error.start)
            raise RayquantError(f"{self.name}, line {line}, is not UTF-8 text; save the file as UTF-8.") from None
        # UTF-16 without a byte-order mark passes for UTF-8, with a NUL for every other character.
        if "\0" in text:
            line = first_line_number + text.count("\n", 0, text.index("\0"))
            raise RayquantError(
                f"{self.name}, line {line}, has a NUL character: it is not UTF-8 text, or needs cleaning."
            )

    def read_text(self, characters: int) -> str:
        with self.text() as file:
            text = file.read(min(characters, MAX_TEXT_CHARACTERS + 1))
        if len(text) > MAX_TEXT_CHARACTERS:
            raise RayquantError(
                f"More than the limit of {MAX_TEXT_CHARACTERS:,} characters would be read of {self.name}; "
                "ask for fewer tokens, or give the text as rows."
            )
        self.check_utf8(text)
        return text
