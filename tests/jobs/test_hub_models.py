"""Jobs on a model from a stand-in for the hub: which commit they read, and when they download it."""

import in_process
import pytest
from hub_server import COMMIT, point_client_at, running_hub
from outputs import digests

from rayquant import RayquantError
from rayquant.storage import Folder

LATER_COMMIT = "decade" * 6 + "c0de"


@pytest.fixture
def hub(models, monkeypatch, tmp_path):
    with running_hub() as server:
        point_client_at(server, monkeypatch, tmp_path / "cache")
        server.add("lab/model", {file.name: file.read_bytes() for file in models("llama").iterdir()})
        yield server


def quantize(out, **settings):
    return in_process.quantize("lab/model", out, **{"method": "rtn", "group_size": 32, "download": True} | settings)


def downloaded(tmp_path):
    return [file.parent.name for file in (tmp_path / "cache").rglob("model.safetensors")]


def test_a_refused_job_downloads_nothing(hub, tmp_path):
    with pytest.raises(RayquantError, match="to sample its own text"):
        quantize(tmp_path / "out", method="gptq", memory_budget=1e-4)
    assert not downloaded(tmp_path)
    assert hub.bytes_sent["model.safetensors"] < 10_000


def test_a_job_downloads_once_its_plan_stands(hub, models, rows_file, tmp_path):
    rows = iter([{"input_ids": list(range(3, 60))}] * 4)
    job = quantize(tmp_path / "out", method="gptq", calibration=rows)
    assert downloaded(tmp_path) == [COMMIT]
    assert (job.planner.source.is_on_hub, job.planner.source.hub_id, job.summary.rows) == (False, "lab/model", 4)
    hub.bytes_sent.clear()
    quantize(tmp_path / "second")
    assert not hub.bytes_sent


def test_a_model_that_the_cache_has_no_room_for_is_read_in_ranges(hub, models, tmp_path, monkeypatch):
    monkeypatch.setattr(Folder, "free_bytes", lambda folder: 0 if folder.path.endswith("cache") else 1 << 40)
    quantize(tmp_path / "out")
    in_process.quantize(models("llama"), tmp_path / "local", method="rtn", group_size=32)
    assert not downloaded(tmp_path)
    assert digests(tmp_path / "out") == digests(tmp_path / "local")


@pytest.mark.parametrize("download", [True, False])
def test_a_job_stays_at_its_commit(hub, tmp_path, download):
    quantize(tmp_path / "out", stop_after_layer=0, download=download)
    hub.add("lab/model", hub.commits["lab/model", COMMIT] | {"README.md": b"Edited."}, commit=LATER_COMMIT)
    with pytest.raises(RayquantError, match=f"was at the commit {COMMIT} and is now at {LATER_COMMIT}"):
        quantize(tmp_path / "out", revision=LATER_COMMIT, download=download)
    job = quantize(tmp_path / "out", download=download)
    assert (job.summary.finished, job.planner.source.hub_commit) == (True, COMMIT)
    assert quantize(tmp_path / "new", download=download).planner.source.hub_commit == LATER_COMMIT
    assert quantize(tmp_path / "old", revision=COMMIT, download=download).planner.source.hub_commit == COMMIT
