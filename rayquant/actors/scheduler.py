"""Which actor runs which task. Plain data, so that it is tested without a cluster."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Ticket = TypeVar("Ticket")


@dataclass
class _Request(Generic[Ticket]):
    ticket: Ticket
    home: Hashable | None
    rank: tuple[int, ...]


@dataclass
class Scheduler(Generic[Ticket]):
    """A task's `home` names what it would like to find on its actor, such as a layer or a lane's activations."""

    idle: list[int]
    _waiting: list[_Request[Ticket]] = field(default_factory=list)
    _owners: dict[Hashable, int] = field(default_factory=dict)

    def submit(self, ticket: Ticket, home: Hashable | None, rank: tuple[int, ...]) -> None:
        self._waiting.append(_Request(ticket, home, rank))

    def release(self, actor: int) -> None:
        self.idle.append(actor)

    def assignments(self) -> list[tuple[Ticket, int]]:
        """Idle actors take their own tasks first, then nobody's, then another's; lower ranks before higher."""
        assigned = []
        while self.idle and self._waiting:
            request = min(self._waiting, key=lambda request: (self._distance(request), request.rank))
            owner = self._owners.get(request.home)
            actor = owner if owner in self.idle else self.idle[0]
            if request.home is not None:
                self._owners.setdefault(request.home, actor)
            self._waiting.remove(request)
            self.idle.remove(actor)
            assigned.append((request.ticket, actor))
        return assigned

    def _distance(self, request: _Request[Ticket]) -> int:
        owner = self._owners.get(request.home)
        return 0 if owner in self.idle else 1 if owner is None else 2
