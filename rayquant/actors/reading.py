"""An actor's reads of tensors: ahead of need, several at once, and counted."""

import os
import tempfile
from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from rayquant.formats.containers.safetensors import Entry
from rayquant.storage.node_cache import NodeCache

# A CPU actor needs its cores for arithmetic, unless reads mostly wait.
_FEW_THREADS, _MANY_THREADS = 2, 8


class Reader:
    def __init__(self, job: str, cache_bytes: int, pinned: bool, remote: bool) -> None:
        # Beside Ray's own files, which are on the node's own disk, and go when a private Ray does.
        directory = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), f"rayquant-{os.getuid()}-{job}")
        self._cache, self._pinned = NodeCache(directory, cache_bytes), pinned
        self._threads = ThreadPoolExecutor(_MANY_THREADS if remote or pinned else _FEW_THREADS)
        self._expected: dict[Hashable, dict[Entry, Future[Tensor]]] = {}
        self._counts: list[int] = []

    def expect(self, shelf: Hashable, entries: Iterable[Entry]) -> None:
        """Start reading, and keep the bytes until something else is put on this `shelf`."""
        self._expected[shelf] = {
            entry: self._pending(entry) or self._threads.submit(self._read, entry) for entry in entries
        }

    def fetch(self, entry: Entry) -> Tensor:
        pending = self._pending(entry)
        return pending.result() if pending else self._read(entry)

    def count(self, size: int) -> None:
        self._counts.append(size)

    def take_count(self) -> int:
        """The bytes read from storage since this was last asked."""
        counts, self._counts = self._counts, []
        return sum(counts)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._cache.clear()

    def _pending(self, entry: Entry) -> Future[Tensor] | None:
        return next((shelf[entry] for shelf in self._expected.values() if entry in shelf), None)

    def _read(self, entry: Entry) -> Tensor:
        raw = torch.empty(entry.nbytes, dtype=torch.uint8, pin_memory=self._pinned)
        self.count(self._cache.read_into(entry.folder, entry.file, entry.offset, raw.numpy()))
        return raw
