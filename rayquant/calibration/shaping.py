"""Cutting and joining token ids to rows of a length."""

from collections.abc import Iterable, Iterator

import numpy as np

from rayquant.calibration.vocabulary import Row, Vocabulary
from rayquant.errors import RayquantError


def split(ids: Row, length: int) -> list[Row]:
    return [ids[start : start + length] for start in range(0, len(ids), length)]


def split_pieces(pieces: Iterable[Row], length: int) -> Iterator[Row]:
    """Full rows, and at the end a shorter one of what is left."""
    rest: Row = np.empty(0, dtype=np.int64)
    for piece in pieces:
        joined = np.concatenate([rest, piece])
        whole = len(joined) - len(joined) % length
        yield from split(joined[:whole], length)
        rest = joined[whole:]
    yield from split(rest, length)


def packed(documents: Iterable[Iterable[Row]], separator: Row, length: int) -> Iterator[Row]:
    return split_pieces(_separated(documents, separator), length)


def _separated(documents: Iterable[Iterable[Row]], separator: Row) -> Iterator[Row]:
    gap = separator[:0]
    for pieces in documents:
        yield gap
        for piece in pieces:
            yield piece
            # Templates and some tokenizers end a document with EOS themselves.
            gap = separator[:0] if np.array_equal(piece[-len(separator) :], separator) else separator


def separator_ids(separator: str | None, vocabulary: Vocabulary) -> Row:
    if separator is not None:
        ids = vocabulary.encode([separator], special_tokens=False)[0] if separator else []
    elif (end := _end_token(vocabulary)) is not None:
        ids = [end]
    else:
        raise RayquantError("The tokenizer has no EOS token to put between packed documents; give a separator.")
    return vocabulary.checked(ids, "The separator")


def _end_token(vocabulary: Vocabulary) -> int | None:
    """Even rows of ids need the tokenizer for this, which its own error does not say."""
    try:
        end: int | None = vocabulary.tokenizer().eos_token_id
    except RayquantError as error:
        raise RayquantError(f"{error} To pack rows without it, give a separator that is empty.") from None
    return end
