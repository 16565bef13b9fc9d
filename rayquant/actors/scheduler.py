"""Which actor runs which task. Plain data, so that it is tested without a cluster."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rayquant.tasks.task import Near, Role, Task

# Enough for a result to go through every coroutine between its task and the next.
_REACTION_TURNS = 50


class Slot(NamedTuple):
    """An actor has one for its device, and one for moving bytes."""

    actor: int
    role: Role


@dataclass(eq=False)
class _Request[Ticket]:
    ticket: Ticket
    role: Role
    home: Hashable | None
    rank: tuple[int, ...]


@dataclass
class Scheduler[Ticket]:
    """A task's `home` names what it would like to find on its actor, such as a layer or a shard group's activations."""

    _slots: list[Slot] = field(default_factory=list)
    _idle: set[Slot] = field(default_factory=set)
    _waiting: list[_Request[Ticket]] = field(default_factory=list)
    _owners: dict[Hashable, int] = field(default_factory=dict)

    def add(self, slot: Slot) -> None:
        self._slots.append(slot)
        self._idle.add(slot)
        self._owners[Near(slot.actor)] = slot.actor

    def remove(self, actor: int) -> None:
        self._slots = [slot for slot in self._slots if slot.actor != actor]
        self._idle.intersection_update(self._slots)
        self._owners = {home: owner for home, owner in self._owners.items() if owner != actor}

    def submit(self, ticket: Ticket, role: Role, home: Hashable | None, rank: tuple[int, ...]) -> None:
        self._waiting.append(_Request(ticket, role, home, rank))

    def release(self, slot: Slot) -> None:
        if slot in self._slots:
            self._idle.add(slot)

    def serving(self, role: Role) -> list[Slot]:
        """A pool of devices that has no actors leaves its work to the other."""
        own = [slot for slot in self._slots if slot.role == role]
        return own or [slot for slot in self._slots if "storage" not in (slot.role, role)]

    def assignments(self) -> list[tuple[Ticket, Slot]]:
        """Idle actors take their own tasks first, then nobody's, then another's; lower ranks before higher."""
        assigned = []
        roles = {request.role for request in self._waiting}
        idle = {role: {slot.actor: slot for slot in self.serving(role) if slot in self._idle} for role in roles}
        while ready := [request for request in self._waiting if idle[request.role]]:
            request = min(ready, key=lambda request: (self._distance(request, idle[request.role]), request.rank))
            choices = idle[request.role]
            slot = choices.get(self._owners.get(request.home, -1)) or next(iter(choices.values()))
            if request.home is not None:
                self._owners.setdefault(request.home, slot.actor)
            self._waiting.remove(request)
            self._idle.remove(slot)
            idle = {role: {actor: s for actor, s in slots.items() if s != slot} for role, slots in idle.items()}
            assigned.append((request.ticket, slot))
        return assigned

    def reserve(self, slot: Slot) -> Ticket | None:
        """Promise `slot` the next group of experts, so that it can read ahead. The last go to whoever is free."""
        serving = self.serving("experts")
        free = [request for request in self._waiting if request.role == "experts" and request.home is None]
        if slot not in serving or len(free) < len(serving):
            return None
        request = min(free, key=lambda request: request.rank)
        request.home = Near(slot.actor)
        return request.ticket

    def _distance(self, request: _Request[Ticket], idle: dict[int, Slot]) -> int:
        owner = self._owners.get(request.home)
        return 0 if owner in idle else 1 if owner is None else 2


def rank_of(task: Task[Any]) -> tuple[int, int, int]:
    """Earlier layers go first, and within a layer the costlier tasks."""
    return task.is_background, task.stage.layer or 0, -task.cost


async def let_others_react() -> None:
    """By turns of the event loop and not by time, of which a busy machine may give them none."""
    for _ in range(_REACTION_TURNS):
        await asyncio.sleep(0)
