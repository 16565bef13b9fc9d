"""Recently read ranges of remote files, on a node's own disk, so that its actors fetch each only once."""

import fcntl
import hashlib
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rayquant.storage.folder import Folder

# A small range costs less to fetch again than to keep.
_LEAST_BYTES = 1 << 16


@dataclass
class NodeCache:
    directory: Path
    limit_bytes: int
    _added: int = 0

    def read_into(self, folder: Folder, name: str, offset: int, buffer: Any) -> int:
        """Returns the bytes that came from `folder` itself."""
        if not folder.service or len(buffer) < _LEAST_BYTES:
            folder.read_into(name, offset, buffer)
            return len(buffer)
        self.directory.mkdir(mode=0o700, exist_ok=True)
        key = hashlib.sha256(repr((folder, name, offset, len(buffer))).encode()).hexdigest()
        with open(os.open(self.directory / key, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as copy:  # noqa: PTH123
            # Whoever has the lock fetches. A copy that was cut short, or found no room, has the wrong size.
            fcntl.flock(copy, fcntl.LOCK_EX)
            if copy.readinto(buffer) == len(buffer):
                return 0
            folder.read_into(name, offset, buffer)
            self._make_room(len(buffer))
            with suppress(OSError):
                os.pwrite(copy.fileno(), buffer, 0)
        return len(buffer)

    def clear(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def _make_room(self, size: int) -> None:
        self._added += size
        if self._added < self.limit_bytes // 32:
            return
        self._added, copies = 0, []
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):
                copies.append((path.stat(), path))
        held = sum(status.st_size for status, _ in copies)
        room = min(self.limit_bytes, (held + shutil.disk_usage(self.directory).free) // 2) - size
        for status, path in sorted(copies, key=lambda copy: -copy[0].st_mtime_ns):
            if (room := room - status.st_size) < 0:
                path.unlink(missing_ok=True)
