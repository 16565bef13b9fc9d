"""A script that outlives the driver, to end its private Ray and remove its folders: `watchdog.py SCRATCH SPILL`.

Ray's agents go on for minutes once their node is gone, and a driver that is killed cannot clean up. Standard input is a
pipe from the driver, which closes however the driver ends.
"""

import shutil
import sys
import time
from contextlib import suppress

import psutil

MARK = "RAYQUANT_PRIVATE_RAY"
"""Set to the scratch folder while Ray starts, so that all its processes inherit it, whenever they begin."""

_PATIENCE_SECONDS = 10


def main(scratch: str, spill: str) -> None:
    sys.stdin.buffer.read()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    # Again until none is left, since one may have been starting another.
    while (processes := _ray_processes(scratch)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    for folder in (scratch, spill):
        shutil.rmtree(folder, ignore_errors=True)


def _ray_processes(scratch: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            # Another thread of the driver may have started a program of its own while the mark was set.
            command = " ".join(process.cmdline())
            is_ray = scratch in command or command.startswith("ray::") or "/ray/" in command
            if is_ray and process.environ().get(MARK) == scratch:
                found.append(process)
    return found


if __name__ == "__main__":
    main(*sys.argv[1:])
