"""Trying users' regular expressions, some of which backtrack for years.

Only a signal interrupts a match, and only the main thread gets one. So they are tried in another process, which runs
this file with nothing but the standard library.
"""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Collection, Sequence

_SPARE_SECONDS = 2.0
# About ten times what a plain pattern takes.
_SECONDS_PER_MATCH = 10e-6


def check_syntax(pattern: str) -> None:
    """Raises `ValueError`."""
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def first_slow(patterns: Sequence[str], names: Collection[str]) -> int | None:
    """The place of the first pattern that takes too much processor time to be matched against all the `names`."""
    if not patterns:
        return None
    request = json.dumps([patterns, list(names)]).encode()
    trial = subprocess.run([sys.executable, "-I", "-S", __file__], input=request, capture_output=True, check=False)
    return len(trial.stdout) if trial.returncode == -signal.SIGVTALRM else None


def _try_all(patterns: list[str], names: list[str]) -> None:
    """Writes a byte for each pattern that is done in time. Each has a share of time, and all have some to spare."""
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    spare_seconds = _SPARE_SECONDS
    for pattern in map(re.compile, patterns):
        signal.setitimer(signal.ITIMER_VIRTUAL, spare_seconds + _SECONDS_PER_MATCH * len(names))
        for name in names:
            pattern.fullmatch(name)
        seconds_left, _ = signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        spare_seconds = min(spare_seconds, seconds_left)
        print(end=".", flush=True)


if __name__ == "__main__":
    _try_all(*json.load(sys.stdin))
