"""Handles to the values that tasks pass to each other. The driver holds these, and never opens one."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class OutputKey(NamedTuple):
    call: int
    number: int


@dataclass(frozen=True, eq=False)
class Stored[Value]:
    """A value in the object store, for as long as the driver holds this. It moves when a task asks for it."""

    key: OutputKey
    actor: int
    node: str
    """Where it was made."""
    reference: Any = None
    """The executor's own. A handle gets it on its way to the driver."""


def pickle_without[Member](kind: type[Member], value: object) -> tuple[bytes, list[Member]]:
    """The value with a gap for each of its members of this `kind`, and those members."""
    outline = io.BytesIO()
    pickler = _Pickler(outline, kind)
    pickler.dump(value)
    return outline.getvalue(), pickler.members


def unpickle_with(outline: bytes, members: Sequence[object]) -> Any:
    return _Unpickler(outline, members).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, kind: type) -> None:
        super().__init__(file)
        self._kind = kind
        self.members: list[Any] = []

    def persistent_id(self, member: object) -> int | None:
        if not isinstance(member, self._kind):
            return None
        self.members.append(member)
        return len(self.members) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, outline: bytes, members: Sequence[object]) -> None:
        super().__init__(io.BytesIO(outline))
        self._members = members

    def persistent_load(self, index: int) -> object:
        return self._members[index]
