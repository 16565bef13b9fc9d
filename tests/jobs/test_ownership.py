"""rayquant deletes or overwrites only what it wrote."""

import json
import shutil

import in_process
import pytest
from outputs import digests

import rayquant
from rayquant import RayquantError
from rayquant.pipeline.monitoring.trace import TraceFile
from rayquant.pipeline.request import Request
from rayquant.settings import Settings, parse
from rayquant.storage import Folder


@pytest.fixture
def run(models, tmp_path):
    def quantize(**settings):
        return in_process.quantize(models("llama"), tmp_path / "out", method="rtn", **settings).summary

    return quantize


@pytest.fixture
def stopped(run, tmp_path):
    run(stop_after_layer=1)
    return tmp_path / "out"


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def hold_mine(folder, *names):
    return all((folder / name).read_text() == "mine" for name in names)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "tokenizer.json",
        "model.safetensors.index.json",
        "model-00001-of-00001.safetensors",
        "model.safetensors",
        "adapter_config.json",
    ],
)
def test_a_file_in_the_way_costs_neither_itself_nor_a_layer(run, stopped, name, stages):
    put(stopped, name)
    before = digests(stopped, "*")
    assert rayquant.status(stopped).state == "stopped"
    with pytest.raises(RayquantError, match=f"holds {name}, which rayquant did not write"):
        run()
    assert digests(stopped, "*") == before

    (stopped / name).unlink()
    assert run().finished
    assert {stage.layer for stage in stages if stage.name.startswith("solving")} <= {2, 3}


def test_a_file_that_arrives_during_the_job_is_not_overwritten(run, before_task, tmp_path):
    before_task(2, lambda: put(tmp_path / "out", "config.json"))
    with pytest.raises(RayquantError, match=r"holds config\.json"):
        run()
    assert hold_mine(tmp_path / "out", "config.json")
    assert rayquant.status(tmp_path / "out").state == "failed"


def test_the_users_files_outlast_a_resume(run, stopped, models):
    in_work = ["notes.txt", "samples.json", "a.json.b.partial", "layer-0000/a.safetensors", "layer-0003/notes.txt"]
    own = ["README.md", "download.partial", ".rayquant-lease-notes", "adapter/adapter_model.safetensors"]
    own += [f".rayquant-work/{name}" for name in (*in_work, "extras/a", "activations-0009/a")]
    put(stopped, *own)
    shutil.copy(models("llama") / "tokenizer.json", stopped)

    summary = run()
    assert hold_mine(stopped, *own)
    assert len(digests(stopped / ".rayquant-work", "*")) == len(in_work) + 2
    assert "rayquant" in (stopped / "rayquant-card.md").read_text()
    assert "README.md, adapter, download.partial, which rayquant did not write" in " ".join(summary.cautions)
    assert rayquant.quantize(models("llama"), stopped, method="rtn").cautions == summary.cautions


@pytest.mark.parametrize("place", ["scratch", "out/scratch"])
def test_a_work_directory_that_was_there_before_stays(run, tmp_path, place):
    """As a mount point must."""
    (tmp_path / place / "lost+found").mkdir(parents=True)
    run(work_dir=tmp_path / place, stop_after_layer=0)
    assert (tmp_path / place / "layer-0000").exists()
    (tmp_path / place / "lost+found").rmdir()
    assert run(work_dir=tmp_path / place).finished
    assert not any((tmp_path / place).iterdir())


def test_a_finished_job_leaves_anothers_work_alone(run, models, tmp_path):
    settings = {"method": "rtn", "work_dir": tmp_path / "work"}
    run(work_dir=tmp_path / "work")
    in_process.quantize(models("llama"), tmp_path / "second", stop_after_layer=0, **settings)
    before = digests(tmp_path, "*")
    rayquant.quantize(models("llama"), tmp_path / "out", **settings)
    with pytest.raises(RayquantError, match="cannot be the work directory"):
        in_process.quantize(models("llama"), tmp_path / "third", method="rtn", work_dir=tmp_path / "out")
    assert digests(tmp_path, "*") == before


@pytest.mark.parametrize("content", ['{"text": "a row"}\n', '{"displayTimeUnit": "ms", "traceEvents": [{"ph": "X"}]}'])
def test_a_trace_replaces_only_a_trace_of_ours(models, tmp_path, content):
    file = tmp_path / "file.json"
    file.touch()
    for _ in range(2):
        TraceFile.at(str(file), ()).write([], 0)
    assert json.loads(file.read_text())["traceEvents"] == []
    file.write_text(content)
    with pytest.raises(RayquantError, match="would overwrite"):
        Request.checked(models("llama"), tmp_path / "out", parse(Settings, {"trace": file}))
    assert file.read_text() == content


def test_an_export_takes_back_only_its_own(run, tmp_path, monkeypatch):
    run()
    write = Folder.write

    def fail_at_the_end(folder, name, content, **options):
        if name == "config.json":
            put(tmp_path / "new", "notes.txt", "adapter/mine")
            raise RayquantError("the plug was pulled")
        write(folder, name, content, **options)

    monkeypatch.setattr(Folder, "write", fail_at_the_end)
    with pytest.raises(RayquantError, match="plug"):
        rayquant.export(tmp_path / "out", tmp_path / "new", format="gptq")
    assert digests(tmp_path / "new", "*").keys() == {"notes.txt", "adapter/mine"}
