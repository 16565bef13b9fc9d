"""What a worker keeps on its device between tasks: activations, passes under way and weights, under one budget.

All of it can be fetched or computed again, to the same bits, so any of it may be dropped at any time.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from rayquant.kernels.backend import Backend

CPU_CACHE_SHARE = 1 / 3
"""Of the memory budget. An accelerator's cache has whatever the running task leaves of it."""
# The rest is for what a task allocates between two looks at the device's memory.
_ACCELERATOR_SHARE = 7 / 8


class CacheKey(NamedTuple):
    kind: str
    owner: Hashable
    """What the entry is dropped with."""
    detail: object = None


@dataclass
class _Entry:
    value: Any
    storages: set[UntypedStorage]
    """Entries may share one."""
    shrink: Callable[[], Iterable[Tensor]] | None


class DeviceCache:
    """What came first stays, since tasks go through their inputs in cycles, in which the oldest is needed next."""

    def __init__(self, backend: Backend, budget_bytes: int) -> None:
        self._backend = backend
        self._limit_bytes = int(budget_bytes * (_ACCELERATOR_SHARE if backend.is_accelerator else CPU_CACHE_SHARE))
        self._entries: dict[CacheKey, _Entry] = {}
        self._users: Counter[UntypedStorage] = Counter()
        self._used_bytes = 0

    def get(self, key: CacheKey) -> Any:
        entry = self._entries.get(key)
        return entry.value if entry else None

    def take(self, key: CacheKey) -> Any:
        """If it is added again, it gets its old place back."""
        entry = self._entries.get(key)
        if not entry:
            return None
        self._release(entry)
        self._entries[key] = _Entry(None, set(), None)
        return entry.value

    def add(
        self,
        key: CacheKey,
        value: Any,
        tensors: Iterable[Tensor],
        shrink: Callable[[], Iterable[Tensor]] | None = None,
    ) -> None:
        """`shrink` makes the value smaller, at some cost to its next use, and gives the tensors that are left."""
        self.take(key)
        entry = self._entries[key] = _Entry(value, set(), shrink)
        self._hold(entry, tensors)

    def trim(self, coming_bytes: int = 0) -> None:
        """Back within the budget, also once the running task has allocated `coming_bytes` more."""
        room = self._room(coming_bytes)
        for entry in reversed(self._entries.values()):
            if self._used_bytes <= room:
                return
            if entry.shrink:
                self._release(entry)
                self._hold(entry, entry.shrink())
                entry.shrink = None
        while self._entries and self._used_bytes > room:
            self._remove(next(reversed(self._entries)))

    def has_room(self, coming_bytes: int) -> bool:
        """Whether the running task could allocate this much within the budget, if all here were dropped."""
        return self._room(coming_bytes) >= 0

    def drop(self, is_stale: Callable[[CacheKey], bool]) -> None:
        for key in list(filter(is_stale, self._entries)):
            self._remove(key)

    def back_off(self) -> None:
        """After the device ran out of memory."""
        self.drop(lambda key: True)
        self._limit_bytes //= 2

    def _room(self, coming_bytes: int) -> int:
        allocated = self._backend.allocated_bytes()
        if allocated is None:
            return self._limit_bytes
        return self._limit_bytes - (allocated - self._used_bytes) - coming_bytes

    def _remove(self, key: CacheKey) -> None:
        self._release(self._entries.pop(key))

    def _hold(self, entry: _Entry, tensors: Iterable[Tensor]) -> None:
        entry.storages = {tensor.untyped_storage() for tensor in tensors}
        self._used_bytes += sum(storage.nbytes() for storage in entry.storages if storage not in self._users)
        self._users.update(entry.storages)

    def _release(self, entry: _Entry) -> None:
        for storage in entry.storages:
            self._users[storage] -= 1
            if not self._users[storage]:
                del self._users[storage]
                self._used_bytes -= storage.nbytes()
        entry.storages = set()
