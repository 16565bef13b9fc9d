"""Documents to token ids, in batches that let the tokenizer use its threads."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from rayquant.calibration.chat import rendered
from rayquant.calibration.documents import Chat, Document, batched
from rayquant.calibration.vocabulary import Row, Vocabulary
from rayquant.errors import RayquantError

_BATCH_ROWS, _BATCH_CHARACTERS = 256, 256 << 10


class Encoded(NamedTuple):
    ids: Row
    was_text: bool


def encoded(documents: Iterable[Document], vocabulary: Vocabulary) -> Iterator[Encoded]:
    for kind, run in groupby(documents, lambda document: type(document.content)):
        if kind is np.ndarray:
            yield from (Encoded(np.asarray(document.content), was_text=False) for document in run)
            continue
        as_text = (_as_text(document, vocabulary) for document in run)
        for batch in batched(as_text, _BATCH_ROWS, _BATCH_CHARACTERS, defer_errors=True):
            # A chat template writes its own special tokens, so the tokenizer's would be a second BOS.
            texts, special_tokens = [str(document.content) for document in batch], kind is not Chat
            for document, ids in zip(batch, vocabulary.encode(texts, special_tokens), strict=True):
                yield Encoded(vocabulary.checked(ids, document.place), was_text=True)


def _as_text(document: Document, vocabulary: Vocabulary) -> Document:
    place, content = document
    text = rendered(*content, vocabulary.tokenizer(), place) if isinstance(content, Chat) else str(content)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RayquantError(f"{place} has half of a surrogate pair in its text.") from None
    return Document(place, text)
