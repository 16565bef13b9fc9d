"""Running the command in a process of its own, and finding what it leaves behind."""

import os
import signal
import subprocess
import sys
import time
import uuid

import psutil

MARK = "RAYQUANT_TEST_RUN"


def environment_without_ray():
    """For a process that is to know nothing of the tests' Ray, and start its own."""
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}


class Command:
    """Without `join`, it knows nothing of the tests' Ray and starts its own."""

    def __init__(self, *arguments, join=None, prefix=(), **variables):
        self.mark = uuid.uuid4().hex
        inherited = dict(os.environ) if join else environment_without_ray()
        inherited.pop("RAYQUANT_TRACEBACK", None)
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "rayquant", *map(str, arguments), *(["--address", join] if join else [])],
            env=inherited | variables | {MARK: self.mark, "SPT_NOENV": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell's background jobs hand it down ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def wait_for(self, text):
        said = []
        for line in self.process.stderr:
            if text in line:
                return
            said.append(line)
        raise AssertionError(f"the command ended without saying {text!r}: {''.join(said)}")

    def finish(self):
        self.stdout, self.stderr = self.process.communicate(timeout=240)
        return self.process.returncode

    def processes(self):
        """Everything that the command started and that still runs."""
        found = psutil.process_iter(["environ", "status", "cmdline"])
        ours = (process for process in found if (process.info["environ"] or {}).get(MARK) == self.mark)
        return [process for process in ours if process.info["status"] != psutil.STATUS_ZOMBIE]

    def leftovers(self, seconds=2):
        deadline = time.monotonic() + seconds
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return [process.info["cmdline"] for process in left]
