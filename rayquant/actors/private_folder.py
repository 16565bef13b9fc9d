"""Temporary folders that do not pile up, even if the whole machine goes down while they are in use."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK_FILE = "rayquant-owner.lock"


@contextmanager
def private_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Also removes those that earlier processes left in `parent`: their lock is there, and nobody holds it."""
    for lock in parent.glob(f"{prefix}*/{_LOCK_FILE}"):
        _remove_if_abandoned(lock)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        with (folder / "locking").open("w") as held:
            # Without locks, as on some network file systems, the folder never counts as abandoned.
            with suppress(OSError):
                fcntl.flock(held, fcntl.LOCK_EX)
                (folder / "locking").rename(folder / _LOCK_FILE)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(lock: Path) -> None:
    with suppress(OSError):
        if lock.parent.lstat().st_uid != os.getuid():
            return
        with lock.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
