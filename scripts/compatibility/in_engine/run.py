"""The engine's side of the harness, for a Python that has the engine and no rayquant.

    python run.py MODULE TRIALS.json

MODULE is imported once, and each trial then runs in a fork, so that a crash or a cached choice of kernel stays there.
A trial's `result` names the JSON file that it writes, beside a log.
"""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

SECONDS_FOR_A_TRIAL = 600


def run_one(function: Callable[[dict], dict], trial: dict) -> None:
    file = Path(trial["result"])
    with file.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    try:
        result = function(trial)
    # What the engine raises is the result.
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}
    file.write_text(json.dumps(result))


def main() -> None:
    trials = json.loads(Path(sys.argv[2]).read_text())
    module = importlib.import_module(sys.argv[1])
    module.prepare({trial["architecture"] for trial in trials if "architecture" in trial})
    gc.freeze()
    for trial in trials:
        child = multiprocessing.get_context("fork").Process(target=run_one, args=(module.run, trial))
        child.start()
        child.join(SECONDS_FOR_A_TRIAL)
        child.kill()
        child.join()
        if not (file := Path(trial["result"])).exists():
            file.write_text(json.dumps({"error": f"its process ended with {child.exitcode}"}))


if __name__ == "__main__":
    main()
