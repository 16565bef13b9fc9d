"""Starting a private Ray that stays on this machine, or joining somebody's cluster.

A default `ray.init` listens on every interface, finds its address by connecting toward a public one, and asks cloud
metadata servers where it is. Some of the switches against that are read when `ray` is imported, so no module on the
way here may import it.
"""

import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from rayquant.actors import watchdog
from rayquant.actors.launcher import local_cores
from rayquant.errors import RayquantError, first_line
from rayquant.settings import ClusterSettings

LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 10
_STORE_SHARE, _SMALL_STORE = 0.15, 8 << 30
# Ray's socket paths, which lie below the scratch folder, must fit in 107 bytes.
_LONGEST_TEMP_PATH = 24
# Ray keeps the first token that a process sees.
_TOKEN = secrets.token_hex(32)
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # A failed task's error is also in each of its payloads, which nobody reads.
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def is_shared(settings: ClusterSettings) -> bool:
    """Whether the job runs on a cluster that is not its own."""
    return _is_connected() or settings.address not in (None, "local")


def private_cpus(settings: ClusterSettings) -> int:
    return max(local_cores(), settings.workers or 1 + (settings.expert_workers or 0))


def private_memory(settings: ClusterSettings) -> tuple[int, int]:
    """This machine's bytes for a private Ray: those beside the object store, and the store's."""
    total, limit = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdecimal():
        total = min(total, int(text))
    store = int(settings.object_store * 2**30 if settings.object_store else _STORE_SHARE * total)
    if not settings.object_store and Path("/dev/shm").exists():
        # Ray refuses a large store that shared memory cannot hold, and puts a small one on disk.
        store = min(store, max(_SMALL_STORE, int(0.9 * shutil.disk_usage("/dev/shm").free)))
    return total - store, store


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def ray_session(settings: ClusterSettings) -> Iterator[None]:
    """Be connected to Ray. A connection that the caller already has is used, and left open."""
    address = settings.address
    if _is_connected():
        if address not in (None, "auto", connected := sys.modules["ray"].get_runtime_context().gcs_address):
            raise RayquantError(f"This process is connected to Ray at {connected}, so it cannot join {address}.")
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with _joined(address) if address and is_shared(settings) else _embedded(settings):
            # In place of Ray's own handler, so that SIGTERM ends a job as Ctrl-C does.
            _handle_termination(signal.default_int_handler)
            yield
    finally:
        _handle_termination(handler)


def _handle_termination(handler: Any) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def loopback_environment() -> Iterator[Path]:
    """Import Ray so that it stays on loopback. Yields the folder that its processes must start with as their HOME."""
    temp = tempfile.gettempdir()
    scratch = Path(tempfile.mkdtemp(prefix="rq", dir=temp if len(temp) <= _LONGEST_TEMP_PATH else "/tmp"))
    private = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN, "RAY_TMPDIR": str(scratch)}
    try:
        # Ray asks the metadata servers only where this file is missing from its home folder.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
        with environment(_QUIET | _LOOPBACK_ONLY | private):
            from ray._private import ray_constants

            if ray_constants.ENABLE_RAY_CLUSTER:
                raise RayquantError(
                    "Ray was imported before rayquant could confine it to this machine; call rayquant before "
                    "importing ray, or call ray.init yourself first."
                )
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


@contextmanager
def _embedded(settings: ClusterSettings) -> Iterator[None]:
    with loopback_environment() as scratch, ExitStack() as watchdogs, ExitStack() as cleanup:
        import ray

        real_home = str(Path.home())
        cleanup.callback(ray.shutdown)
        with environment({"HOME": str(scratch)}):
            ray.init(
                address="local",
                include_dashboard=False,
                _node_ip_address=LOOPBACK,
                num_cpus=private_cpus(settings),
                object_store_memory=private_memory(settings)[1],
                object_spilling_directory=str(Path(settings.spill_dir).resolve()) if settings.spill_dir else None,
                runtime_env={"env_vars": {"HOME": real_home}},
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        # Leaving its context closes its pipe and waits for it.
        watchdogs.enter_context(_start_watchdog(scratch))
        yield


def _start_watchdog(scratch: Path) -> subprocess.Popen[bytes]:
    """Our Ray's processes are those below this one that name its scratch folder, and theirs."""
    ours = []
    for process in psutil.Process().children():
        with suppress(psutil.Error):
            if any(str(scratch) in argument for argument in process.cmdline()):
                ours += [process, *process.children(recursive=True)]
    command = [sys.executable, "-P", watchdog.__file__, str(scratch), *(str(process.pid) for process in ours)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    on_this_machine = address != "auto" and _check_reachable(address) in (LOOPBACK, "localhost")
    with environment(_QUIET | (_LOOPBACK_ONLY if on_this_machine else {})):
        import ray

        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise RayquantError(f"The Ray cluster at {address} cannot be joined ({first_line(error)}).") from None
        try:
            yield
        finally:
            ray.shutdown()


def _check_reachable(address: str) -> str:
    """The address's host. Left to itself, Ray retries an address with no listener for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise RayquantError(f"The address should be 'auto' or the head node's HOST:PORT, not {address!r}.") from None
    except OSError as error:
        raise RayquantError(f"No Ray cluster answers at {address} ({first_line(error)}).") from None
    return parts.hostname
