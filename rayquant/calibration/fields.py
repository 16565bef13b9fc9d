"""Which of a row's fields hold its content."""

import reprlib
from collections.abc import Collection, Iterable
from typing import Any

from rayquant.errors import RayquantError

IDS, MASK, TEXT, SYSTEM, TOOLS = "input_ids", "attention_mask", "text", "system", "tools"
CHATS = ("messages", "conversations", "conversation")
# In order of preference.
CONTENT = (IDS, TEXT, *CHATS)
COMPANIONS = (MASK, SYSTEM, TOOLS)


def folded(name: Any) -> str:
    return str(name).strip().casefold()


def matching(names: Collection[Any], wanted: Iterable[str]) -> dict[str, Any]:
    """For each wanted field that is among `names`, how it is spelled there. The exact spelling wins."""
    spellings = {folded(name): name for name in names}
    return {name: name if name in names else spellings[folded(name)] for name in wanted if folded(name) in spellings}


def content_fields(names: Collection[Any], column: str | None, place: str) -> list[Any]:
    if found := matching(names, [column] if column else CONTENT):
        return list(found.values())
    present = reprlib.Repr()
    present.maxlist = 20
    if column:
        raise RayquantError(f"{place} has no column {column!r}, only {present.repr(list(names))}.")
    raise RayquantError(
        f"{place} has no text, input_ids, messages or conversations, only {present.repr(list(names))}; "
        "name the one to read with the column option."
    )
