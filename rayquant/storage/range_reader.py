"""Many small reads of remote files as a few large ones, for one process. A node's actors share a `NodeCache`."""

import mmap
import os
import tempfile
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from rayquant.errors import RayquantError
from rayquant.storage.folder import Folder

_MOST_SPAN_BYTES = 256 << 20
# Fetching this much that is not wanted takes about as long as one more request.
_MOST_GAP_BYTES = 4 << 20
_SPANS_AHEAD = 2
# Each holds a file descriptor.
_MOST_KEPT_SPANS = 48
_THREADS = 16


class ByteRange(NamedTuple):
    folder: Folder
    file: str
    start: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + self.size


class RangeReader:
    """Merges the ranges that will be read into spans, and keeps the latest in temporary files that have no name."""

    def __init__(self, ranges: Iterable[ByteRange] = (), kept_bytes: int = 1 << 30) -> None:
        by_file: dict[tuple[Folder, str], list[ByteRange]] = {}
        for one in ranges:
            if one.folder.is_remote_as_stored and one.size:
                by_file.setdefault((one.folder, one.file), []).append(one)
        self._spans_by_file = {file: _merged(own) for file, own in by_file.items()}
        self._spans = [span for spans in self._spans_by_file.values() for span in spans]
        self._positions = {span: position for position, span in enumerate(self._spans)}
        self._kept_bytes = kept_bytes
        self._fetches: OrderedDict[ByteRange, Future[memoryview | None]] = OrderedDict()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS)

    def read_into(self, folder: Folder, name: str, offset: int, buffer: Any) -> None:
        """From any thread. What lies in no span is read directly."""
        view = memoryview(buffer).cast("B")
        while view and (span := self._span_at(folder, name, offset)):
            content = self._content_of(span)
            if content is None:
                break
            piece = content[offset - span.start :][: len(view)]
            if not piece:
                raise RayquantError(f"{folder / name} is truncated.")
            view[: len(piece)] = piece
            view = view[len(piece) :]
            offset += len(piece)
        if view:
            folder.read_into(name, offset, view)

    def _span_at(self, folder: Folder, name: str, offset: int) -> ByteRange | None:
        spans = self._spans_by_file.get((folder, name), [])
        position = bisect_right(spans, offset, key=lambda span: span.stop)
        return spans[position] if position < len(spans) and spans[position].start <= offset else None

    def _content_of(self, span: ByteRange) -> memoryview | None:
        position = self._positions[span]
        with self._lock:
            for wanted in self._spans[position : position + 1 + _SPANS_AHEAD]:
                if wanted not in self._fetches:
                    self._fetches[wanted] = self._threads.submit(_fetch, wanted)
            self._fetches.move_to_end(span)
            fetch = self._fetches[span]
            while self._keeps_too_much():
                self._fetches.popitem(last=False)
        if fetch.exception():
            # So that a caller who tries again does not meet the same error.
            with self._lock:
                self._fetches.pop(span, None)
        return fetch.result()

    def _keeps_too_much(self) -> bool:
        return len(self._fetches) > _MOST_KEPT_SPANS or sum(span.size for span in self._fetches) > self._kept_bytes


DIRECT = RangeReader()
"""Merges nothing."""


def _merged(ranges: list[ByteRange]) -> list[ByteRange]:
    """Of one file."""
    runs: list[ByteRange] = []
    for one in sorted(ranges, key=lambda one: one.start):
        if runs and one.start - runs[-1].stop <= _MOST_GAP_BYTES:
            runs[-1] = runs[-1]._replace(size=max(runs[-1].stop, one.stop) - runs[-1].start)
        else:
            runs.append(one)
    return [
        run._replace(start=start, size=min(_MOST_SPAN_BYTES, run.stop - start))
        for run in runs
        for start in range(run.start, run.stop, _MOST_SPAN_BYTES)
    ]


def _fetch(span: ByteRange) -> memoryview | None:
    """None if the temporary folder has no room."""
    try:
        with tempfile.TemporaryFile() as copy:
            # Writing to a mapping of a full disk would end the process.
            os.posix_fallocate(copy.fileno(), 0, span.size)
            content = memoryview(mmap.mmap(copy.fileno(), span.size))
    except OSError:
        return None
    return content[: span.folder.read_up_to(span.file, span.start, content)]
