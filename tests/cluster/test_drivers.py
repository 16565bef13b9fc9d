"""Drivers that are killed, that meet another, or whose own Ray fails them."""

import os
import signal
import subprocess
import sys
import time

import pytest
import tiny
from commands import Command
from outputs import digests

from rayquant import RayquantError, status
from rayquant.events import LayerDone
from rayquant.pipeline.state import lease
from rayquant.storage import Folder

KILLED_AT = """
import os, signal, sys, rayquant
from rayquant.storage import Folder

moment, name, address, source, out, rows = sys.argv[1:]
create, die = Folder.create, lambda: os.kill(os.getpid(), signal.SIGKILL)

def fatal(folder, file, fill, **options):
    if not file.startswith(name):
        return create(folder, file, fill, **options)
    if moment != "before":
        create(folder, file, fill if moment == "after" else lambda stream: (stream.write(b"{"), die()), **options)
    die()

Folder.create = fatal
rayquant.quantize(source, out, calibration=rows, group_size=32, address=address, workers=1, threads=1)
"""

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("moment", "name", "redone"),
    [
        pytest.param("before", "layer-0001/manifest", [1], marks=pytest.mark.exhaustive),
        ("during", "layer-0001/manifest", [1]),
        pytest.param("after", "layer-0000/manifest", [1], marks=pytest.mark.exhaustive),
        ("during", "model-0", []),
    ],
)
def test_a_killed_driver_is_resumed_at_the_first_uncommitted_layer(job, cluster, rows_file, moment, name, redone):
    command = [sys.executable, "-c", KILLED_AT, moment, name, cluster, job.source, job.out, rows_file]
    assert subprocess.run(command, timeout=200).returncode == -signal.SIGKILL
    assert not (job.out / "config.json").exists()
    assert status(job.out).state == "stopped"
    job.finishes_unchanged()
    assert [event.layer for event in job.events if isinstance(event, LayerDone)] == redone
    assert not [file for file in job.out.iterdir() if file.name.startswith(".") or file.suffix == ".partial"]


@pytest.fixture
def brief_leases(monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(lease, "LIFE_SECONDS", 2.0)


def from_another_machine(folder):
    other = lease.Lease(Folder.at(folder))
    other._content = lease.Holder(host="far-away", processes="other", pid=1, born=0).model_dump_json().encode()
    return other


def test_a_second_driver_is_refused_on_this_machine_and_from_another(job, brief_leases):
    work = job.run(stop_after_layer=0) / ".rayquant-work"
    saved = digests(job.out, "*")
    for other, where in [
        (lease.Lease(Folder.at(work)), f"process {os.getpid()}"),
        (from_another_machine(job.out), "process 1 on far-away"),
    ]:
        with other.held(print), pytest.raises(RayquantError, match=f"Another rayquant job is using .*{where}"):
            job.run()
    assert digests(job.out, "*") == saved
    with from_another_machine(job.out).held(print):
        assert (status(job.out).state, status(job.out).message) == ("running", "process 1 on far-away")


def test_a_silent_driver_is_taken_over_and_fenced_off(job, faults, brief_leases):
    silent = from_another_machine(job.run(stop_after_layer=0) / ".rayquant-work")
    silent._write()

    def take_over(*_):
        for file in job.out.rglob(f"{lease.PREFIX}*"):
            file.unlink()

    faults.at("routing", 1, before=take_over)
    with pytest.raises(RayquantError, match="has taken over"):
        job.run()
    assert "Waiting up to 2 s" in job.notices
    with pytest.raises(RayquantError, match="has taken over"):
        silent.confirm()
    assert not (job.out / ".rayquant-work" / "layer-0001" / "manifest.json").exists()
    job.finishes_unchanged()


@pytest.fixture
def many_rows(tmp_path):
    """Their activations take 100 MB in each of two streams."""
    return tiny.save_rows(tmp_path / "many.jsonl", tiny.random_rows()[:64] * 48)


def spilling(models, many_rows, tmp_path, **variables):
    arguments = ("--calibration", many_rows, "--samples", 9999, "--method", "gptq", "--memory-budget", 0.1)
    store = ("--object-store", 0.08, "--spill-dir", tmp_path / "spill", "--threads", 1, "--workers", 1)
    return Command("quantize", models("phi3"), tmp_path / "spilled", *arguments, *store, **variables)


@pytest.mark.exhaustive
def test_activations_that_exceed_the_store_spill(quantize, models, many_rows, tmp_path):
    command, spilled = spilling(models, many_rows, tmp_path), False
    while command.process.poll() is None:
        spilled |= any(file.is_file() for file in (tmp_path / "spill").rglob("*"))
        time.sleep(0.2)
    assert (command.finish(), spilled) == (0, True), command.stderr
    settings = {"calibration": many_rows, "samples": 9999, "method": "gptq", "memory_budget": 0.1, "group_size": 128}
    assert digests(tmp_path / "spilled") == digests(quantize(models("phi3"), **settings))


def test_a_full_spill_disk_is_named(models, many_rows, tmp_path):
    lower_limit = (
        "from rayquant.actors.ray_session import _OWN_NODES\n"
        "_OWN_NODES.update(RAY_local_fs_capacity_threshold='0.0001')"
    )
    (tmp_path / "sitecustomize.py").write_text(lower_limit)
    command = spilling(models, many_rows, tmp_path, PYTHONPATH=str(tmp_path))
    assert command.finish() == 1
    assert f"there is no room in {tmp_path / 'spill'}" in command.stderr
    assert not list(tmp_path.rglob("manifest.json"))


@pytest.mark.exhaustive
def test_rays_memory_monitor_is_reported_as_host_memory(models, tmp_path):
    limits = {"RAY_memory_usage_threshold": "0.01", "RAY_min_memory_free_bytes": "-1"}
    command = Command("quantize", models("mixtral"), tmp_path / "out", "--method", "rtn", **limits)
    assert command.finish() == 1
    assert "ran out of host memory" in command.stderr.splitlines()[-1]
    assert not command.leftovers()


@pytest.mark.exhaustive
def test_a_dead_head_ends_the_driver_and_a_new_cluster_resumes(quantize, rows_file, tmp_path):
    source = tiny.save_model("mixtral", tmp_path / "deep", num_hidden_layers=120)
    arguments = ("--calibration", rows_file, "--group-size", 32, "--threads", 1, "--workers", 1, "--max-check-error", 9)
    command = Command("quantize", source, tmp_path / "out", *arguments)
    command.wait_for(": committed")
    next(process for process in command.processes() if "gcs_server" in process.info["cmdline"][0]).kill()
    assert command.finish() != 0
    assert "head node does not answer" in command.stderr
    assert not command.leftovers(seconds=10)
    assert digests(quantize(source, max_check_error=9)) == digests(quantize(source, "unbroken", max_check_error=9))
