"""Actors that read and write in a bucket, and read from a stand-in for the hub."""

import uuid
from pathlib import Path

import pytest
from commands import Command
from hub_server import point_client_at, running_hub
from outputs import digests
from s3_server import SECRET, Bucket

import rayquant
from rayquant import RayquantError
from rayquant.actors.ray_session import environment
from rayquant.events import LayerDone, TaskDone
from rayquant.storage import Folder

pytestmark = pytest.mark.slow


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


def test_reads_are_counted(job):
    job.run(method="rtn", calibration=None)
    read = sum(event.read_bytes for event in job.events if isinstance(event, TaskDone))
    assert 0.9 < read / (job.source / "model.safetensors").stat().st_size < 1.1
