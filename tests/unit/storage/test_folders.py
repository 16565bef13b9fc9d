"""Sources, work and outputs in a bucket, on a real S3 server on loopback, and models on a stand-in for the hub."""

import json
import random

import pytest
import tiny
from hub_server import COMMIT, point_client_at, running_hub
from s3_server import SECRET

import rayquant
from rayquant import RayquantError
from rayquant.pipeline.source.locating import _fits_cache
from rayquant.storage import Folder
from rayquant.storage.node_cache import NodeCache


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
