"""Remote files in large blocks on a node's own disk, so that the node fetches each byte once, in few requests.

A layer of an FP8 MoE has thousands of tensors, and the hub allows a few thousand requests in five minutes.
"""

import fcntl
import hashlib
import mmap
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from rayquant.errors import RayquantError
from rayquant.storage.folder import Folder

_BLOCKS = 24
_LEAST_BLOCK_BYTES = 8 << 20
# One system call moves under 2 GiB.
_MOST_BLOCK_BYTES = 3 << 29
_PREFETCH_THREADS = 16
# Actors may work on more layers at once than the cache is meant for. Dropping their blocks would fetch each many times.
_IN_USE_SECONDS = 120


class _Block(NamedTuple):
    folder: Folder
    file: str
    number: int

    @property
    def name(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()


class NodeCache:
    """All who share a `directory` must give the same `limit_bytes`, from which the size of a block follows."""

    def __init__(self, directory: Path, limit_bytes: int) -> None:
        self._directory = directory
        self._block_bytes = min(max(limit_bytes // _BLOCKS, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
        self._limit_bytes = max(limit_bytes, self._block_bytes)
        self._prefetcher = ThreadPoolExecutor(_PREFETCH_THREADS)
        self._announced: set[_Block] = set()
        self._fetched_sizes: list[int] = []

    def read_into(self, folder: Folder, name: str, offset: int, buffer: Any) -> int:
        """Returns the bytes that this process has fetched from storage since the last call."""
        view = memoryview(buffer).cast("B")
        if not folder.is_remote_as_stored:
            folder.read_into(name, offset, view)
            return len(view)
        for block in self._blocks_of(folder, name, offset, len(view)):
            start = max(offset, block.number * self._block_bytes)
            stop = (block.number + 1) * self._block_bytes
            self._read_from(block, start, view[start - offset : stop - offset])
        return self._take_fetched()

    def prefetch(self, ranges: Iterable[tuple[Folder, str, int, int]]) -> None:
        """Begin to fetch, all at once, what holds these offsets and sizes. An error is left for the read to meet."""
        for folder, name, offset, size in ranges:
            for block in self._blocks_of(folder, name, offset, size) if folder.is_remote_as_stored else ():
                if block not in self._announced:
                    self._announced.add(block)
                    self._prefetcher.submit(self._fetch_once, block)

    def clear(self) -> None:
        self._prefetcher.shutdown(wait=False, cancel_futures=True)
        shutil.rmtree(self._directory, ignore_errors=True)

    def _blocks_of(self, folder: Folder, name: str, offset: int, size: int) -> list[_Block]:
        if not size:
            return []
        numbers = range(offset // self._block_bytes, (offset + size - 1) // self._block_bytes + 1)
        return [_Block(folder, name, number) for number in numbers]

    def _read_from(self, block: _Block, offset: int, view: memoryview) -> None:
        self._fetch_once(block)
        try:
            with (self._directory / block.name).open("rb", buffering=0) as copy:
                os.utime(copy.fileno())
                copy.seek(offset % self._block_bytes)
                count = copy.readinto(view)
        # The disk has no room for the block, or another actor has just dropped it.
        except FileNotFoundError:
            block.folder.read_into(block.file, offset, view)
            self._fetched_sizes.append(len(view))
            return
        if count != len(view):
            raise RayquantError(f"{block.folder / block.file} is truncated.")

    def _fetch_once(self, block: _Block) -> None:
        path = self._directory / block.name
        if path.exists():
            return
        self._directory.mkdir(mode=0o700, exist_ok=True)
        with _locked(path.with_suffix(".lock")):
            if not path.exists() and self._make_room():
                self._fetch(block, path)

    def _fetch(self, block: _Block, path: Path) -> None:
        partial = path.with_suffix(".partial")
        try:
            with partial.open("w+b") as copy:
                try:
                    # Writing to a mapping of a full disk would end the process.
                    os.posix_fallocate(copy.fileno(), 0, self._block_bytes)
                except OSError:
                    return
                mapping = memoryview(mmap.mmap(copy.fileno(), self._block_bytes))
                size = block.folder.read_up_to(block.file, block.number * self._block_bytes, mapping)
                copy.truncate(size)
            self._fetched_sizes.append(size)
            with suppress(FileNotFoundError):  # another actor has cleared the cache
                partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self) -> bool:
        """Drop the blocks that were used longest ago. Returns whether there is room for one more."""
        copies = []
        for path in self._directory.iterdir():
            with suppress(FileNotFoundError):
                if not path.suffix:
                    copies.append((path.stat(), path))
        needed = sum(status.st_size for status, _ in copies) + self._block_bytes
        disk_limit = (needed + shutil.disk_usage(self._directory).free) // 2
        for status, path in sorted(copies, key=lambda copy: copy[0].st_mtime_ns):
            if needed <= min(self._limit_bytes, disk_limit) or time.time() - status.st_mtime < _IN_USE_SECONDS:
                break
            path.unlink(missing_ok=True)
            needed -= status.st_size
        return needed <= disk_limit

    def _take_fetched(self) -> int:
        """Safe among threads, since `pop` is atomic."""
        total = 0
        with suppress(IndexError):
            while True:
                total += self._fetched_sizes.pop()
        return total


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
