"""Sources, work and outputs in a bucket, on a real S3 server on loopback, and models on a stand-in for the hub."""

import json
import random
import uuid
from pathlib import Path

import pytest
import tiny
from commands import Command
from hub_server import COMMIT, point_client_at, running_hub
from outputs import digests
from s3_server import SECRET, Bucket

import rayquant
from rayquant import RayquantError
from rayquant.actors.ray_session import environment
from rayquant.events import LayerDone, TaskDone
from rayquant.pipeline.source.locating import _fits_cache
from rayquant.storage import Folder
from rayquant.storage.node_cache import NodeCache

pytest_plugins = ["s3_server"]


def files_holding(text, *folders):
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return [file for file in files if text.encode() in file.read_bytes()]


def test_a_job_wholly_in_a_bucket_resumes_and_cleans_up(job, bucket, rows_file, nodes, tmp_path):
    local, job.source, job.out = job.source, bucket.upload(job.source, "source"), f"s3://{bucket.name}/out/"
    work = f"s3://{bucket.name}/work"
    job.run(work_dir=work, stop_after_layer=0)
    assert (rayquant.status(job.out).state, rayquant.status(job.out).committed_layers) == ("stopped", 1)
    assert bucket.keys("work/activations-0001/manifest")
    job.run(work_dir=work, workers=2)
    assert [event.layer for event in job.events if isinstance(event, LayerDone)] == [1]
    copy = bucket.download("out", tmp_path / "copy")
    assert digests(copy) == job.wanted
    assert digests(copy, "tokenizer*") == digests(local, "tokenizer*")
    assert not bucket.keys("work") and not bucket.keys("out/.")
    (tmp_path / "text.txt").write_text("w4 w9 w200 w17")
    remote, here = (
        rayquant.evaluate(*pair, text=tmp_path / "text.txt") for pair in ((job.source, job.out), (local, copy))
    )
    assert remote == here
    assert not files_holding(SECRET, nodes.home, copy)


def test_a_login_in_a_uri_is_used_and_never_shown(job, endpoint, tmp_path):
    bucket = Bucket(endpoint)
    job.out = f"s3://key:{SECRET}@{bucket.name}/out?endpoint_override={endpoint}&region=us-east-1"
    job.run()
    assert job.summary.out == f"s3://{bucket.name}/out"
    assert digests(bucket.download("out", tmp_path / "copy")) == job.wanted
    with pytest.raises(RayquantError, match="belongs to another job") as caught:
        job.run(bits=8)
    assert SECRET not in f"{caught.value} {job.events} {Folder.at(job.out)!r}"


def test_uris_are_parsed_without_any_request():
    assert str(Folder.at("gs://bucket/a//b/") / "c") == "gs://bucket/a/b/c"
    assert not Folder.at("gs://bucket/a").is_within(Folder.at("/bucket"))
    with pytest.raises(RayquantError, match="with any / as %2F") as caught:
        Folder.at(f"s3://key:{SECRET}/more@bucket/a")
    assert SECRET not in str(caught.value)


def test_a_missing_bucket_or_model_is_named(bucket, models):
    with pytest.raises(RayquantError, match=f"s3://{bucket.name}/nothing does not exist"):
        rayquant.plan(f"s3://{bucket.name}/nothing")
    with pytest.raises(RayquantError, match="no-such-bucket"):
        rayquant.plan("s3://no-such-bucket/model")


def test_a_bucket_is_read_in_blocks(bucket, tmp_path):
    folder = Folder.at(f"s3://{bucket.name}/data")
    content = random.Random(0).randbytes(9 << 20)
    folder.write("file", content)
    cache = NodeCache(tmp_path / "cache", 0)
    buffer = bytearray(2000)
    offsets = (0, 5000, (8 << 20) - 1000)
    for offset, fetched in zip(offsets, (8 << 20, 0, 1 << 20), strict=True):
        assert cache.read_into(folder, "file", offset, buffer) == fetched
        assert buffer == content[offset : offset + 2000]


def test_an_index_cannot_name_files_outside_the_model(tmp_path):
    source = tiny.save_model("llama", tmp_path / "source")
    (source / "model.safetensors").rename(tmp_path / "other.safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(RayquantError, match="lies outside it"):
        rayquant.plan(source)


def test_a_gated_hub_model_is_read_in_ranges_and_its_token_reaches_no_file(job, nodes, cluster, rows_file, tmp_path):
    token = f"hf_{uuid.uuid4().hex}"
    with environment({"HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "node-cache")}):
        node = nodes.add_node(num_cpus=1, resources={"online": 1}, object_store_memory=200 << 20)
    with running_hub() as hub:
        hub.add("lab/gated", {file.name: file.read_bytes() for file in job.source.iterdir()})
        hub.gated, hub.token = {"lab/gated"}, token
        variables = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path / "cache")}
        settings = ("--calibration", rows_file, "--group-size", 32, "--threads", 1, "--dense-resource", "online")
        command = Command("quantize", "lab/gated", job.out, *settings, join=cluster, HF_TOKEN=token, **variables)
        assert command.finish() == 0, command.stderr
    nodes.crash(node)
    assert digests(job.out) == job.wanted
    assert not [file for file in tmp_path.rglob("*.safetensors") if file.parent != job.out]
    assert token not in command.stdout + command.stderr
    assert not files_holding(token, nodes.home, tmp_path)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub() as server:
        point_client_at(server, monkeypatch, tmp_path)
        yield server


@pytest.mark.parametrize("mishap", [429, 500, None])
def test_a_passing_failure_of_the_hub_hides_no_file(hub, mishap):
    hub.add("lab/model", {"LICENSE": b"text"})
    hub.mishaps["revision"] = [mishap]
    assert Folder.on_hub(hub.endpoint, "lab/model", COMMIT).files() == ["LICENSE"]
    assert not hub.mishaps["revision"]


def test_the_hubs_refusal_is_not_asked_for_again(hub):
    hub.add("lab/gated", {"config.json": b"{}"})
    hub.gated = {"lab/gated"}
    with pytest.raises(OSError, match="401"):
        Folder.on_hub(hub.endpoint, "lab/gated", COMMIT).read("config.json")
    assert hub.requests["resolve"] == 1


def test_only_what_the_cache_lacks_has_to_fit_its_disk(hub, tmp_path, monkeypatch):
    shards = {f"{name}.safetensors": bytes(1000) for name in "abc"}
    index = json.dumps({"weight_map": {name: name for name in shards}}).encode()
    files = {"config.json": b"{}", "model.safetensors.index.json": index, **shards}
    hub.add("lab/model", files)
    monkeypatch.setattr(Folder, "free_bytes", lambda folder: 3000)
    cache, fits = Folder.at(tmp_path / "models--lab--model"), []
    cache.write("refs/main", COMMIT.encode())
    for name, content in files.items():
        cache.write(f"snapshots/{COMMIT}/{name}", content)
        fits.append(_fits_cache("lab/model"))
    assert fits == [False, False, False, True, True]
    assert hub.requests["tree"] == len(files) - 1


def test_reads_are_counted(job):
    job.run(method="rtn", calibration=None)
    read = sum(event.read_bytes for event in job.events if isinstance(event, TaskDone))
    assert 0.9 < read / (job.source / "model.safetensors").stat().st_size < 1.1
