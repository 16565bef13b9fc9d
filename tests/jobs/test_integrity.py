"""Bytes are checked from the source, through the work directory, to the finished output."""

import hashlib
import json
import os
import random
import shutil

import in_process
import pytest
import safetensors
import tiny
import torch
from outputs import digests
from safetensors.torch import load_file, save, save_file
from typer.testing import CliRunner

import rayquant
from rayquant import RayquantError
from rayquant.cli import app
from rayquant.formats.containers.safetensors import read_header, read_model_headers
from rayquant.pipeline.output import verification
from rayquant.pipeline.output.folder import OutputFolder
from rayquant.storage import Folder

SHARD = "model-00001-of-00001.safetensors"


def quantize(source, out, **settings):
    return in_process.quantize(source, out, method="rtn", **settings).summary


@pytest.fixture(scope="module")
def finished(models, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    quantize(models("llama"), out)
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


@pytest.fixture
def source(models, tmp_path):
    return shutil.copytree(models("llama"), tmp_path / "source")


def flip(file, place=-1):
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)


def flip_keeping_the_time(file):
    before = file.stat()
    flip(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def mutated(content, pick):
    """A few bytes changed, dropped or repeated, mostly in the header."""
    place = pick.randrange(len(content))
    length = pick.randint(1, 4)
    return pick.choice(
        [
            content[:place] + bytes([pick.choice(b'0123456789-.,e" \xff')]) + content[place + 1 :],
            content[:place] + content[place + length :],
            content[: place + length] + content[place:],
        ]
    )


def test_a_shard_is_refused_exactly_when_safetensors_refuses_it(tmp_path):
    tensors = {"a": torch.ones(2, 3), "b": torch.ones(0, 4), "c": torch.ones(4, dtype=torch.int8)}
    content, pick, accepted = save(tensors, {"format": "pt"}), random.Random(0), 0
    for _ in range(1000):
        (tmp_path / "file").write_bytes(mutant := mutated(content, pick))
        try:
            theirs = {key for key, _ in safetensors.deserialize(mutant)}
        except safetensors.SafetensorError:
            with pytest.raises(RayquantError):
                read_header(Folder.at(tmp_path), "file")
        else:
            assert read_header(Folder.at(tmp_path), "file").keys() == theirs
            accepted += 1
    assert 25 < accepted < 500


def test_the_index_decides_between_two_copies_of_a_tensor(tmp_path):
    save_file({"a": torch.ones(1), "b": torch.ones(1)}, tmp_path / "1.safetensors")
    save_file({"a": torch.ones(1), "c": torch.ones(1)}, tmp_path / "2.safetensors")
    files = {"a": "1.safetensors", "b": "1.safetensors", "c": "2.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert {key: entry.file for key, entry in read_model_headers(Folder.at(tmp_path)).items()} == files
    shutil.copy(tmp_path / "1.safetensors", tmp_path / "model.safetensors")
    with pytest.raises(RayquantError, match="two sets of weights"):
        read_model_headers(Folder.at(tmp_path))
    (tmp_path / "2.safetensors").unlink()
    assert read_model_headers(Folder.at(tmp_path))["a"].file == "model.safetensors"


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.safetensors", flip_keeping_the_time),
        ("model.safetensors", lambda file: os.truncate(file, 100)),
        ("model.safetensors", os.remove),
        ("config.json", flip),
        ("tokenizer.json", flip),
    ],
)
def test_a_source_that_changes_stops_the_job_before_the_next_commit(source, tmp_path, before_task, name, change):
    before_task(2, lambda: change(source / name))
    with pytest.raises(RayquantError, match=f"{name} changed while it was in use"):
        quantize(source, tmp_path / "out")
    assert not list(tmp_path.glob("out/.rayquant-work/layer-000[23]/manifest.json"))


def test_a_source_that_changed_between_runs_is_known_by_its_bytes_too(source, tmp_path):
    quantize(source, tmp_path / "out", stop_after_layer=0)
    flip_keeping_the_time(source / "model.safetensors")
    with pytest.raises(RayquantError, match="the source weights changed"):
        quantize(source, tmp_path / "out")


def test_other_files_may_change_beside_the_source(source, tmp_path, before_task):
    before_task(2, lambda: [(source / name).write_text("new") for name in ("README.md", "train.log")])
    assert quantize(source, tmp_path / "out").finished


@pytest.mark.parametrize("damage", [flip, lambda file: os.truncate(file, file.stat().st_size - 1), os.remove])
def test_a_part_that_rots_during_the_job_is_found_and_redone(finished, models, tmp_path, task_hooks, damage):
    def rot(stage):
        if parts := list(tmp_path.glob(".rayquant-work/layer-0000/manifest.json")):
            task_hooks.clear()
            damage(next(parts[0].parent.glob("mlp*.safetensors")))

    task_hooks.append(rot)
    with pytest.raises(RayquantError, match=r"layer-0000/mlp.* has been damaged"):
        quantize(models("llama"), tmp_path)
    assert not (tmp_path / "config.json").exists()
    quantize(models("llama"), tmp_path)
    assert digests(tmp_path) == digests(finished)


def test_a_resume_writes_again_only_the_shards_that_are_damaged(tmp_path, monkeypatch):
    source = tiny.save_model("llama", tmp_path / "source", vocab_size=4096, intermediate_size=2048)
    out, finish = tmp_path / "out", OutputFolder.finish

    def damage_and_finish(*arguments):
        flip(min(out.glob("model-*")))
        finish(*arguments)

    with monkeypatch.context() as patch, pytest.raises(RayquantError, match=r"model-00001.* was changed or removed"):
        patch.setattr(OutputFolder, "finish", damage_and_finish)
        quantize(source, out, shard_size=1)
    written = {file: file.stat().st_mtime_ns for file in sorted(out.glob("model-*"))}
    quantize(source, out, shard_size=1)
    assert len(written) > 2
    assert [file for file, time in written.items() if file.stat().st_mtime_ns != time] == [min(written)]
    quantize(source, tmp_path / "unbroken", shard_size=1)
    assert digests(out) == digests(tmp_path / "unbroken")


def test_the_record_holds_the_hash_of_every_file(finished, tmp_path):
    rayquant.export(finished, tmp_path, format="gptq")
    for folder in (finished, tmp_path):
        files = json.loads((folder / "rayquant-files.json").read_text())["files"]
        assert files.keys() == digests(folder, "*").keys() - {"rayquant-files.json"}
        for name, recorded in files.items():
            assert recorded["sha256"] == hashlib.sha256((folder / name).read_bytes()).hexdigest()
        result = CliRunner().invoke(app, ["verify", str(folder)])
        assert (result.exit_code, f"is intact: {len(files)} files" in result.stdout) == (0, True)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (SHARD, flip_keeping_the_time, "has changed"),
        (SHARD, lambda file: os.truncate(file, 1000), "has 1,000 bytes instead of"),
        ("tokenizer.json", os.remove, "is missing"),
        ("config.json", os.remove, "is missing"),
        ("rayquant-report.parquet", flip, "has changed"),
        ("rayquant-files.json", os.remove, "is missing"),
        ("model.safetensors", lambda file: file.touch(), "was added"),
    ],
)
def test_a_damaged_output_is_never_finished(out, models, name, damage, message):
    damage(out / name)
    before, message = digests(out, "*"), f"{name} {message}"
    assert (rayquant.status(out).state, message in rayquant.status(out).message) == ("failed", True)
    result = CliRunner().invoke(app, ["verify", str(out)])
    assert (result.exit_code, message in result.stderr) == (1, True)
    with pytest.raises(RayquantError, match=message):
        rayquant.quantize(models("llama"), out, method="rtn")
    assert digests(out, "*") == before


def test_status_reads_a_large_file_only_if_it_is_newer_than_the_record(out, monkeypatch):
    monkeypatch.setattr(verification, "_ALWAYS_READ_BYTES", 0)
    flip(out / SHARD)
    assert rayquant.status(out).state == "failed"
    os.utime(out / SHARD, ns=(1, 1))
    assert rayquant.status(out).state == "finished"
    with pytest.raises(RayquantError, match="has changed"):
        rayquant.verify(out)


def test_an_edited_card_is_named_by_verify_alone(out, models):
    (out / "README.md").write_text("My own words.")
    assert rayquant.status(out).state == "finished"
    assert rayquant.quantize(models("llama"), out, method="rtn").finished
    with pytest.raises(RayquantError, match=r"README\.md has 13 bytes"):
        rayquant.verify(out)


def test_only_a_finished_output_is_verified(models, tmp_path):
    with pytest.raises(RayquantError, match="holds no output of rayquant's"):
        rayquant.verify(models("llama"))
    quantize(models("llama"), tmp_path, stop_after_layer=0)
    with pytest.raises(RayquantError, match="is unfinished"):
        rayquant.verify(tmp_path)


def test_an_export_gives_damaged_weights_no_new_hashes(out, tmp_path):
    tensors = {key: tensor.clone() for key, tensor in load_file(out / SHARD).items()}
    tensors["model.layers.1.mlp.up_proj.weight_packed"].zero_()
    save_file(tensors, out / SHARD)
    with pytest.raises(RayquantError, match=f"is damaged: {SHARD}"):
        rayquant.export(out, tmp_path / "new", format="gptq")
    assert not any((tmp_path / "new").iterdir())
