"""Keeping two drivers out of one folder, on any storage and from any machine.

A driver writes a lease of its own and then looks for others, so of two that start together at least one sees the other.
Ages are judged by the storage's clock alone.
"""

import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from rayquant.errors import RayquantError
from rayquant.events import Listener, Notice
from rayquant.storage import Folder

PREFIX = ".rayquant-lease-"
LEASE_NAME = re.compile(rf"{re.escape(PREFIX)}[0-9a-f]{{16}}")
RENEWAL_SECONDS = 5.0
LIFE_SECONDS = 60.0


class Holder(BaseModel):
    host: str
    processes: str
    """Equal for drivers that can see each other's process ids."""
    pid: int
    born: float

    @classmethod
    def this_process(cls) -> "Holder":
        space = ""
        with suppress(OSError):
            space = f"{Path('/proc/sys/kernel/random/boot_id').read_text()}{Path('/proc/self/ns/pid').readlink()}"
        return cls(host=socket.gethostname(), processes=space, pid=os.getpid(), born=_start_time(os.getpid()))

    def is_alive(self) -> bool | None:
        """None if this process cannot tell."""
        if not self.processes or self.processes != self.this_process().processes:
            return None
        with suppress(psutil.NoSuchProcess):
            is_same_process = abs(_start_time(self.pid) - self.born) < 2
            return is_same_process and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        return False


class Lease:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.name = f"{PREFIX}{secrets.token_hex(8)}"
        self._content = Holder.this_process().model_dump_json().encode()

    @contextmanager
    def held(self, listener: Listener) -> Iterator[None]:
        stop = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[stop], daemon=True)
        self._write()
        renewer.start()
        try:
            for name in set(_leases(self.folder)) - {self.name}:
                self._take_over(name, listener)
            yield
        finally:
            stop.set()
            renewer.join()
            with suppress(OSError):
                self.folder.remove(self.name)

    def confirm(self) -> None:
        """A driver that was frozen or cut off may have been taken for dead, and must write no more."""
        if not self.folder.has(self.name):
            raise RayquantError(f"Another rayquant job has taken over {self.folder}.")

    def _take_over(self, name: str, listener: Listener) -> None:
        """Remove another's lease once it is known to be dead, or refuse once it is known to live."""
        holder = _holder(self.folder, name)
        is_alive = holder.is_alive() if holder else False
        if is_alive is None:
            is_alive = self._is_being_renewed(name, listener)
        if holder and is_alive:
            raise RayquantError(f"Another rayquant job is using {self.folder} (process {holder.pid} on {holder.host}).")
        self.folder.remove(name)

    def _is_being_renewed(self, name: str, listener: Listener) -> bool:
        """Waits until the lease is renewed, is removed or has expired. Our own lease gives the storage's time."""
        first_seen = self.folder.info(name).mtime_ns
        is_announced = False
        while (renewed := self.folder.info(name).mtime_ns) is not None:
            if renewed != first_seen:
                return True
            now = self.folder.info(self.name).mtime_ns or 0
            if now - renewed > LIFE_SECONDS * 1e9:
                break
            self.confirm()
            if not is_announced:
                question = f"whether another job still uses {self.folder}"
                listener(Notice(f"Waiting up to {LIFE_SECONDS:g} s to see {question}."))
                is_announced = True
            time.sleep(RENEWAL_SECONDS / 10)
        return False

    def _renew(self, stop: threading.Event) -> None:
        while not stop.wait(RENEWAL_SECONDS):
            with suppress(OSError, RayquantError):
                self.confirm()
                self._write()

    def _write(self) -> None:
        self.folder.write(self.name, self._content, durable=False)


def live_holder(folder: Folder) -> Holder | None:
    """For a reader, who writes nothing, and so goes by its own clock."""
    for name in _leases(folder):
        holder = _holder(folder, name)
        renewed = folder.info(name).mtime_ns or 0
        is_alive = holder.is_alive() if holder else False
        if is_alive or (is_alive is None and time.time() - renewed / 1e9 < LIFE_SECONDS):
            return holder
    return None


def _leases(folder: Folder) -> list[str]:
    return [info.base_name for info in folder.listing() if LEASE_NAME.fullmatch(info.base_name)]


def _holder(folder: Folder, name: str) -> Holder | None:
    with suppress(FileNotFoundError, ValidationError):
        return Holder.model_validate_json(folder.read(name))
    return None


def _start_time(pid: int) -> float:
    """Since boot, so that setting the clock does not change it."""
    return psutil.Process(pid).create_time() - psutil.boot_time()
