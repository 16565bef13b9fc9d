"""A script that outlives the driver, to end its private Ray: `watchdog.py SCRATCH PID...`.

Ray's agents go on for minutes once their node is gone, and a driver that is killed cannot clean up. Standard input is a
pipe from the driver, which closes however the driver ends.
"""

import select
import shutil
import sys
from contextlib import suppress

import psutil

_LOOK_SECONDS = 2


def main(scratch: str, pids: list[int]) -> None:
    # psutil remembers when each started, so a number that is used again is never signalled.
    processes: set[psutil.Process] = set()
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            processes.add(psutil.Process(pid))
    driver_is_gone = False
    while not driver_is_gone:
        driver_is_gone = bool(select.select([sys.stdin], [], [], _LOOK_SECONDS)[0])
        for process in list(processes):
            with suppress(psutil.NoSuchProcess):
                processes.update(process.children())
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], [int(pid) for pid in sys.argv[2:]])
