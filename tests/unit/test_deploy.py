"""The launch files, with stand-ins for the programs that they call."""

import os
import shlex
import subprocess

import typer
import yaml
from paths import ROOT

from rayquant.cli import app

DEPLOY = ROOT / "deploy"
STAND_INS = {
    "scontrol": "echo 127.0.0.1",
    "seq": "true",
    "srun": 'echo "srun $*"; while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "ray": 'echo "ray $*"',
    "rayquant": 'echo "rayquant $*"',
    "python": "echo token",
}


def parsed(arguments):
    return typer.main.get_command(app).commands["quantize"].make_context("quantize", arguments).params


def test_the_slurm_script(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "RAYQUANT_SCRATCH": str(tmp_path / "scratch"),
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_JOB_NODELIST": "node",
        "SLURM_JOB_NUM_NODES": "4",
        "SLURM_GPUS_PER_NODE": "h100:8",
        "SLURM_CPUS_PER_TASK": "64",
    }
    command = ["bash", DEPLOY / "slurm.sh", "model", "out", "--wait-for-nodes", "5"]
    output = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout
    calls = {line.split()[0]: line.split()[1:] for line in output.splitlines()}
    assert "--cpus-per-task=64" in calls["srun"]
    spill = tmp_path / "scratch" / f"rayquant-{os.getpid()}" / "spill"
    assert {"--num-gpus=8", f"--object-spilling-directory={spill}"} < set(calls["ray"])
    flags = parsed(calls["rayquant"][1:])
    assert (flags["workers"], flags["wait_for_nodes"]) == ("32", "5")
    assert not list((tmp_path / "scratch").iterdir())


def test_the_ray_job_asks_for_its_gpus_and_leaves_the_token_to_the_operator():
    text = (DEPLOY / "rayjob.yaml").read_text()
    job = yaml.safe_load(text)["spec"]
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    (container,) = group["template"]["spec"]["containers"]
    gpus = group["replicas"] * int(container["resources"]["limits"]["nvidia.com/gpu"])
    assert parsed(shlex.split(job["entrypoint"])[2:])["workers"] == str(gpus)
    assert job["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert "RAY_AUTH" not in text
