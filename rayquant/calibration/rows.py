"""Turning a file into rows of token ids."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from rayquant.errors import RayquantError

Row = NDArray[np.int64]

DEFAULT_TEXT_LENGTH = 2048
MAX_LINE_CHARACTERS = 64 << 20
_JSON_LINES_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_OTHER_DATA_SUFFIXES = {".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".bz2", ".xz", ".zip"}
# Plain text is read up to the larger of these, which leaves enough to spread the rows over.
_LEAST_TEXT_CHARACTERS, _CHARACTERS_PER_TOKEN = 4 << 20, 8


@dataclass(frozen=True)
class Vocabulary:
    """What reading data needs to know about the model."""

    size: int
    context_length: int | None
    encode: Callable[[str, bool], list[int]]
    """Text, and whether to add the tokenizer's special tokens."""


def check_file(path: Path) -> None:
    if not path.is_file():
        raise RayquantError(f"The data file {path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.suffix.lower() in _OTHER_DATA_SUFFIXES:
        raise RayquantError(f"{path} is a {path.suffix} file, and only plain text and JSON Lines are read.")
    if not path.stat().st_size:
        raise RayquantError(f"{path} is empty.")


def read_rows(path: Path, vocabulary: Vocabulary, samples: int, seq_len: int | None) -> list[Row]:
    """Up to `samples` rows: the first of a JSON Lines file, or evenly spaced windows of a text."""
    if seq_len and vocabulary.context_length and seq_len > vocabulary.context_length:
        raise RayquantError(f"seq_len is {seq_len}, and the model's context holds {vocabulary.context_length} tokens.")
    with _opened(path) as file:
        if path.suffix.lower() in _JSON_LINES_SUFFIXES:
            rows = list(islice(_json_rows(file, path, vocabulary, seq_len), samples))
        else:
            rows = _text_rows(file, path, vocabulary, samples, _text_length(vocabulary, seq_len))
    if not rows:
        raise RayquantError(f"{path} holds no tokens.")
    return rows


def digest(rows: list[Row]) -> str:
    return hashlib.sha256(b"".join(len(row).to_bytes(8, "little") + row.tobytes() for row in rows)).hexdigest()


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise RayquantError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def _text_length(vocabulary: Vocabulary, seq_len: int | None) -> int:
    return seq_len or min(DEFAULT_TEXT_LENGTH, vocabulary.context_length or DEFAULT_TEXT_LENGTH)


def _text_rows(file: TextIO, path: Path, vocabulary: Vocabulary, samples: int, length: int) -> list[Row]:
    text = file.read(max(_LEAST_TEXT_CHARACTERS, _CHARACTERS_PER_TOKEN * samples * length))
    if "\0" in text:
        raise RayquantError(f"{path} is not UTF-8 text; save it as UTF-8.")
    rows = _split(_checked(vocabulary.encode(text, False) if text.strip() else [], vocabulary, str(path)), length)
    if len(rows) <= samples:
        return rows
    whole = sum(len(row) == length for row in rows)
    return [rows[index * (whole - 1) // max(1, samples - 1)] for index in range(samples)]


def _json_rows(file: TextIO, path: Path, vocabulary: Vocabulary, seq_len: int | None) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), start=1):
        place = f"{path}, line {number},"
        if len(line) == MAX_LINE_CHARACTERS:
            raise RayquantError(f"{place} is longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            raise RayquantError(f"{place} is not valid JSON; each line should hold one whole object.") from None
        fields = record if isinstance(record, dict) else {}
        if fields.get("input_ids") is not None:
            ids = _checked(_without_padding(fields, place), vocabulary, place)
            yield from _split(ids, seq_len or vocabulary.context_length or max(1, len(ids)))
        elif isinstance(text := fields.get("text"), str):
            ids = _checked(vocabulary.encode(text, True) if text.strip() else [], vocabulary, place)
            yield from _split(ids, _text_length(vocabulary, seq_len))
        else:
            raise RayquantError(f"{place} is not an object with a 'text' string or an 'input_ids' list.")


def _without_padding(record: dict[str, Any], place: str) -> list[int]:
    ids, mask = record["input_ids"], record.get("attention_mask")
    if not isinstance(ids, list) or set(map(type, ids)) - {int}:
        raise RayquantError(f"{place} has input_ids that are not a list of whole numbers.")
    if mask is None:
        return ids
    if not isinstance(mask, list) or len(mask) != len(ids) or any(keep not in (0, 1) for keep in mask):
        raise RayquantError(f"{place} has an attention_mask that is not a 0 or 1 for each of its input_ids.")
    return [token for token, keep in zip(ids, mask, strict=True) if keep]


def _checked(ids: list[int], vocabulary: Vocabulary, place: str) -> Row:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocabulary.size:
            raise RayquantError(f"{place} has the token id {token}, outside the vocabulary of {vocabulary.size}.")
    return np.array(ids, dtype=np.int64)


def _split(ids: Row, length: int) -> list[Row]:
    return [ids[start : start + length] for start in range(0, len(ids), length)]
