"""Running an engine's side of the harness, in its own virtualenv and with no network but loopback."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

RUNNER = Path(__file__).with_name("in_engine") / "run.py"
# The engines report usage and look for their own address outside, unless they cannot.
LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONPATH": "",
    # Compiling an engine's modules takes longer than all else in its start-up.
    "PYTHONDONTWRITEBYTECODE": "",
}


def can_isolate() -> bool:
    try:
        return subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def run_trials(python: Path, module: str, trials: Sequence[dict], work: Path) -> None:
    """All in one start-up. Those that have a result from an earlier run are left out."""
    waiting = list({trial["result"]: trial for trial in trials if not Path(trial["result"]).exists()}.values())
    if not waiting:
        return
    if not can_isolate():
        raise SystemExit("The engines run only in a network namespace, and `unshare --net` or `ip` does not work here.")
    file = work / f"{module}-{os.getpid()}.json"
    file.write_text(json.dumps(waiting))
    with file.with_suffix(".log").open("w") as log:
        command = [*LOOPBACK_ONLY, python, RUNNER, module, file]
        done = subprocess.run(command, cwd=work, env=os.environ | ENVIRONMENT, stdout=log, stderr=log)
    if done.returncode:
        raise SystemExit(f"{module} could not be run; see {log.name}.")


def result_of(trial: dict) -> dict:
    return json.loads(Path(trial["result"]).read_text())
