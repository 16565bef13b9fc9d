"""Turning a file into rows of token ids."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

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


class Rows(NamedTuple):
    calibration: list[Row]
    checks: list[Row]


@dataclass(frozen=True)
class Vocabulary:
    """What reading data needs to know about the model."""

    size: int
    context_length: int | None
    encode: Callable[[str, bool], list[int]]
    """Text, and whether to add the tokenizer's special tokens."""

    def row_length(self, asked: int | None, default: int) -> int:
        if asked and self.context_length and asked > self.context_length:
            raise RayquantError(f"seq_len is {asked}, and the model's context holds {self.context_length} tokens.")
        return asked or min(default, self.context_length or default)


def check_file(path: Path) -> None:
    if not path.exists() or path.is_dir():
        raise RayquantError(f"The data file {path} {'is a folder' if path.exists() else 'does not exist'}.")
    if path.suffix.lower() in _OTHER_DATA_SUFFIXES:
        raise RayquantError(f"{path} is a {path.suffix} file, and only plain text and JSON Lines are read.")
    if path.is_file() and not path.stat().st_size:
        raise RayquantError(f"{path} is empty.")


def read_rows(path: Path, vocabulary: Vocabulary, samples: int, seq_len: int | None, spare: int = 0) -> Rows:
    """Up to `samples` rows, the first of a JSON Lines file or evenly spaced windows of a text, and `spare` others."""
    length = vocabulary.row_length(seq_len, DEFAULT_TEXT_LENGTH)
    with _opened(path) as file:
        if path.suffix.lower() in _JSON_LINES_SUFFIXES:
            rows = list(islice(_json_rows(file, path, vocabulary, length, seq_len), samples + spare))
            found = Rows(rows[:samples], rows[samples:])
        else:
            text = file.read(max(_LEAST_TEXT_CHARACTERS, _CHARACTERS_PER_TOKEN * samples * length))
            found = _windows(_text_ids(text, path, vocabulary), length, samples, spare)
    if not found.calibration:
        raise RayquantError(f"{path} holds no tokens.")
    return found


def digest(rows: Sequence[Row]) -> str:
    return hashlib.sha256(b"".join(len(row).to_bytes(8, "little") + row.tobytes() for row in rows)).hexdigest()


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise RayquantError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def _text_ids(text: str, path: Path, vocabulary: Vocabulary) -> Row:
    if "\0" in text:
        raise RayquantError(f"{path} is not UTF-8 text; save it as UTF-8.")
    return _checked(vocabulary.encode(text, False) if text.strip() else [], vocabulary, str(path))


def _windows(ids: Row, length: int, samples: int, spare: int) -> Rows:
    """The short last window counts only if the whole ones are too few."""
    windows = _split(ids, length)
    chosen = _evenly_spaced(range(len(windows) if len(windows) <= samples else len(ids) // length), samples)
    others = _evenly_spaced(sorted(set(range(len(windows))) - set(chosen)), spare)
    return Rows([windows[index] for index in chosen], [windows[index] for index in others])


def _evenly_spaced(values: Sequence[int], count: int) -> list[int]:
    # torch's own rounding, so that other tools which space their windows this way get the same ones.
    import torch

    places = torch.linspace(0, len(values) - 1, min(count, len(values))).long().tolist()
    return list(values) if count >= len(values) else [values[place] for place in places]


def _json_rows(
    file: TextIO, path: Path, vocabulary: Vocabulary, text_length: int, seq_len: int | None
) -> Iterator[Row]:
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
            if not text.isascii() and text.encode(errors="replace").decode() != text:
                raise RayquantError(f"{place} has half of a surrogate pair in its text.")
            yield from _split(
                _checked(vocabulary.encode(text, True) if text.strip() else [], vocabulary, place), text_length
            )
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
