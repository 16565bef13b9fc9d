"""Starting a private Ray that stays on this machine, or joining somebody's cluster.

A default `ray.init` listens on every interface, finds its address by connecting toward a public one, and asks cloud
metadata servers where it is. Some of the switches against that are read when `ray` is imported, so no module on the
way here may import it.
"""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rayquant.actors import watchdog
from rayquant.actors.host_memory import HostMemory
from rayquant.actors.placement import local_cores
from rayquant.actors.private_folder import private_folder
from rayquant.errors import RayquantError, first_line
from rayquant.job_plan import SpillDisk
from rayquant.settings import ClusterSettings

LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 10
SPILL_THRESHOLD = 0.8
"""The share of its object store that Ray fills before it spills."""
SPILL_DISK_LIMIT = 0.99
"""A private Ray stores nothing more once the spill disk is this full."""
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
# For a newer release, tests/cluster/test_loopback.py has to show that it stays on loopback.
_PRIVATE_VERSIONS = (2, 56), (2, 61)
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_OWN_NODES = {
    # By default Ray's workers run at nice 15, where any other work on the machine starves them.
    "RAY_worker_niceness": "0",
    "RAY_local_fs_capacity_threshold": str(SPILL_DISK_LIMIT),
    # So that setting a process's title leaves its environment readable, for the watchdog.
    "SPT_NOENV": "1",
}


def is_shared(settings: ClusterSettings) -> bool:
    """Whether the job runs on a cluster that is not its own."""
    return _is_connected() or settings.address not in (None, "local")


def private_cpus(settings: ClusterSettings) -> int:
    return max(local_cores(), settings.workers or 1 + (settings.expert_workers or 0))


def private_spill(settings: ClusterSettings, memory: HostMemory) -> SpillDisk:
    """A private Ray spills into a folder of its own below this one."""
    folder = Path(settings.spill_dir or tempfile.gettempdir()).resolve()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir():
        raise RayquantError(f"The spill directory cannot be {folder}, because {existing} is a file.")
    return SpillDisk(str(folder), memory.store_is_on_disk)


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def ray_session(settings: ClusterSettings) -> Iterator[SpillDisk | None]:
    """Be connected to Ray. A connection that the caller already has is used, and left open.

    Yields where Ray spills, if it is a private one.
    """
    address = settings.address
    if _is_connected():
        if address not in (None, "auto", connected := sys.modules["ray"].get_runtime_context().gcs_address):
            raise RayquantError(f"This process is connected to Ray at {connected}, so it cannot join {address}.")
        yield None
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        # So that SIGTERM ends a job as Ctrl-C does.
        _handle_termination(signal.default_int_handler)
        with _joined(address) if address and is_shared(settings) else _embedded(settings) as spill:
            # Ray has put its own handler there.
            _handle_termination(signal.default_int_handler)
            yield spill
    finally:
        _handle_termination(handler)


def _handle_termination(handler: Any) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def loopback_environment() -> Iterator[Path]:
    """Import Ray so that it stays on loopback. Yields the folder that its processes must start with as their HOME."""
    with _scratch_folder() as scratch, _confined(scratch):
        yield scratch


def _scratch_folder() -> AbstractContextManager[Path]:
    temp = tempfile.gettempdir()
    return private_folder(Path(temp if len(temp) <= _LONGEST_TEMP_PATH else "/tmp"), "rq")


@contextmanager
def _confined(scratch: Path) -> Iterator[None]:
    private = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN, "RAY_TMPDIR": str(scratch)}
    # Ray asks the metadata servers only where this file is missing from its home folder.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    with environment(_QUIET | _LOOPBACK_ONLY | _OWN_NODES | private):
        from ray._private import ray_constants

        if ray_constants.ENABLE_RAY_CLUSTER:
            raise RayquantError(
                "Ray was imported before rayquant could confine it to this machine; call rayquant before "
                "importing ray, or call ray.init yourself first."
            )
        yield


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


def _check_private_version() -> None:
    installed = metadata.version("ray")
    oldest, newest = _PRIVATE_VERSIONS
    if not oldest <= tuple(map(int, installed.split(".")[:2])) <= newest:
        wanted = f"ray>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"
        raise RayquantError(
            f"Ray {installed} is not known to stay private to you and this machine; "
            f"join a cluster of that version with --address, or install '{wanted}'."
        )


@contextmanager
def _embedded(settings: ClusterSettings) -> Iterator[SpillDisk]:
    _check_private_version()
    memory = HostMemory.for_private_ray(settings)
    spill_disk = private_spill(settings, memory)
    Path(spill_disk.folder).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        scratch = stack.enter_context(_scratch_folder())
        spill = stack.enter_context(private_folder(Path(spill_disk.folder), "rayquant-spill-"))
        # Before Ray starts anything. Leaving its context closes its pipe and waits for it.
        stack.enter_context(_start_watchdog(scratch, spill))
        stack.enter_context(_confined(scratch))
        import ray

        real_home = str(Path.home())
        stack.callback(ray.shutdown)
        try:
            with environment({"HOME": str(scratch), watchdog.MARK: str(scratch)}):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    _node_ip_address=LOOPBACK,
                    num_cpus=private_cpus(settings),
                    _memory=memory.process_bytes,
                    object_store_memory=memory.store_bytes,
                    object_spilling_directory=str(spill),
                    runtime_env={"env_vars": {"HOME": real_home}},
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
        except SystemExit:  # from Ray's handler of SIGTERM
            raise KeyboardInterrupt from None
        # Ray raises anything down to a bare Exception when one of its processes does not come up.
        except Exception as error:
            raise RayquantError(f"The private Ray did not start ({first_line(error)}).") from error
        yield spill_disk


def _start_watchdog(scratch: Path, spill: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", watchdog.__file__, str(scratch), str(spill)]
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
