"""`ray job submit` to a head on loopback. It needs the `jobs` extra."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from outputs import digests

from rayquant.actors.ray_session import LOOPBACK, loopback_environment

pytestmark = pytest.mark.slow
RAY = [sys.executable, "-m", "ray.scripts.scripts"]


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def test_a_submitted_job_gives_the_same_bytes(cold_job, rows_file, tmp_path):
    pytest.importorskip("aiohttp_cors")
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe" / "job.yaml").write_text(f"calibration: {rows_file}\ngroup_size: 32\nthreads: 1\nworkers: 1\n")
    with loopback_environment() as home:
        variables = os.environ | {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        port, start = free_port(), ["start", "--head", "--block", f"--node-ip-address={LOOPBACK}", "--num-cpus=2"]
        start += [f"--port={free_port()}", f"--dashboard-host={LOOPBACK}", f"--dashboard-port={port}"]
        # The tests' own cluster holds the agent's usual port.
        start += [f"--dashboard-agent-listen-port={free_port()}"]
        start += ["--include-dashboard=true", "--min-worker-port=0", "--max-worker-port=0", "--num-gpus=0"]
        submit = ["job", "submit", "--address", f"http://{LOOPBACK}:{port}", "--working-dir", tmp_path / "recipe", "--"]
        submit += ["rayquant", "quantize", cold_job.source, cold_job.out, "--config", "job.yaml", "--address", "auto"]
        with subprocess.Popen([*RAY, *start], env=variables, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("Ray runtime started" in line for line in head.stdout)
                time.sleep(3)  # for the head's agent, which runs the job
                done = subprocess.run([*RAY, *submit], env=variables, capture_output=True, text=True, timeout=300)
            finally:
                head.terminate()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "layer 1: committed (2/2)" in done.stdout
    assert digests(cold_job.out) == cold_job.wanted
