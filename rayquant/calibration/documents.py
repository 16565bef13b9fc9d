"""What a stored row holds: token ids, text or a conversation."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rayquant.calibration import fields
from rayquant.calibration.chat import Message, standard_messages
from rayquant.calibration.vocabulary import Row, Vocabulary
from rayquant.errors import RayquantError

# Without a limit, an endless generator of blank rows would hang the job.
MAX_BLANK_ROWS = 1_000_000
_CHARACTERS_PER_TOKEN = 4


class Record(NamedTuple):
    place: str
    """The subject of an error's sentence, such as 'data.csv, row 3,'."""
    value: Any


class Chat(NamedTuple):
    messages: list[Message]
    tools: Any


class Document(NamedTuple):
    place: str
    content: Row | str | Chat

    @property
    def characters(self) -> int:
        """Roughly, which is enough to bound a batch."""
        if isinstance(self.content, Chat):
            return sum(len(message["content"]) for message in self.content.messages)
        return len(self.content) * (1 if isinstance(self.content, str) else _CHARACTERS_PER_TOKEN)


def documents_of(records: Iterable[Record], column: str | None, vocabulary: Vocabulary) -> Iterator[Document]:
    """Blank rows are left out."""
    blank_rows = 0
    for place, value in records:
        content = _content(value, column, vocabulary, place)
        blank_rows = blank_rows + 1 if content is None else 0
        if content is not None:
            yield Document(place, content)
        elif blank_rows > MAX_BLANK_ROWS:
            raise RayquantError(f"{place} follows {MAX_BLANK_ROWS:,} blank rows, which is the limit.")


def batched(
    documents: Iterable[Document], most_rows: int, most_characters: int, defer_errors: bool = False
) -> Iterator[list[Document]]:
    """With `defer_errors` a bad row fails only once those before it are used up, so reading ahead fails no job."""
    batch: list[Document] = []
    characters = 0
    try:
        for document in documents:
            batch.append(document)
            characters += document.characters
            if len(batch) >= most_rows or characters >= most_characters:
                yield batch
                batch, characters = [], 0
    except RayquantError:
        if batch and defer_errors:
            yield batch
        raise
    if batch:
        yield batch


def _content(row: Any, column: str | None, vocabulary: Vocabulary, place: str) -> Row | str | Chat | None:
    name, value, companions = "", row, {}
    if isinstance(row, Mapping):
        keys = fields.content_fields(row.keys(), column, place)
        key = next((key for key in keys if row[key] is not None), keys[0])
        name, value = fields.folded(key), row[key]
        companions = {wanted: row[found] for wanted, found in fields.matching(row.keys(), fields.COMPANIONS).items()}
    value = _as_list(value, name, place) if name == fields.IDS or name in fields.CHATS else _plain(value)
    if value is None:
        return None
    kind = name if name in fields.CONTENT else _kind_of(value)
    if kind == fields.IDS:
        mask = _as_list(companions.get(fields.MASK), fields.MASK, place) if name == fields.IDS else None
        ids = _without_padding(value, mask, place)
        return vocabulary.checked(ids, place) if ids else None
    if kind in fields.CHATS:
        messages = standard_messages(value, companions.get(fields.SYSTEM), place)
        tools = _as_list(companions.get(fields.TOOLS), fields.TOOLS, place)
        return Chat(messages, tools or None) if messages else None
    if not isinstance(value, str):
        wanted = "a string as its text" if name == fields.TEXT else "text, token ids or messages"
        raise RayquantError(f"{place} should have {wanted}, and has a value of the type {type(value).__name__}.")
    return value if value.strip() else None


def _kind_of(value: Any) -> str:
    """For a bare row, or a column whose name does not say."""
    if not isinstance(value, list) or (value and isinstance(value[0], str)):
        return fields.TEXT
    return fields.CHATS[0] if value and isinstance(value[0], Mapping) else fields.IDS


def _plain(value: Any) -> Any:
    """Lists for arrays and tensors, including the batch of one that a tokenizer returns."""
    if hasattr(value, "tolist"):
        return value.tolist()[0] if getattr(value, "ndim", 1) == 2 and len(value) == 1 else value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _as_list(value: Any, name: str, place: str) -> Any:
    """CSV has no lists, so a cell holds them as JSON."""
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else _plain(value)
    except (ValueError, RecursionError):
        raise RayquantError(f"{place} has a string as its {name} that is not a list in JSON.") from None


def _without_padding(ids: Any, mask: Any, place: str) -> list[int]:
    if not isinstance(ids, list) or any(
        kind is not int and not issubclass(kind, np.integer) for kind in set(map(type, ids))
    ):
        raise RayquantError(f"{place} has input_ids that are not a list of whole numbers.")
    if mask is None:
        return ids
    if not isinstance(mask, list) or len(mask) != len(ids) or any(keep not in (0, 1) for keep in mask):
        raise RayquantError(f"{place} has an attention_mask that is not a 0 or 1 for each of its input_ids.")
    return [token for token, keep in zip(ids, mask, strict=True) if keep]
