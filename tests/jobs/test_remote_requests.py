"""How many requests a whole command takes, on servers that are slow and answer 429. `pytest -s` prints the counts.

The model has DeepSeek-V3's 256 experts, its attention's share of a layer and its 2.6 files a layer, at a tiny width.
"""

import json
import logging
from itertools import accumulate

import in_process
import pytest
import tiny
from gcs_server import StorageProcess
from hub_server import point_client_at, running_hub
from outputs import digests
from safetensors.torch import load_file, save_file

import rayquant
from rayquant.storage import node_cache, range_reader

LAYERS = 4
FILES_PER_LAYER = 163 / 62
REAL_LAYER_BYTES = 11.5e9
MOST_REQUESTS_PER_LAYER = 30
# For the driver and a node together. pyarrow makes two requests of each read on S3, and three on Google's storage.
MOST_BUCKET_REQUESTS_PER_LAYER = 2 * MOST_REQUESTS_PER_LAYER
JOB = {"method": "rtn", "group_size": 32, "preset": "keep-attention", "engine": "rayquant", "download": False}


def split_into_files(folder, file_bytes):
    """In the order of the layers, as releases are."""
    tensors = load_file(folder / "model.safetensors")
    keys = sorted(tensors)
    ends = accumulate(tensors[key].nbytes for key in keys)
    files = {key: f"model-{int(end // file_bytes):05d}.safetensors" for key, end in zip(keys, ends, strict=True)}
    for name in set(files.values()):
        save_file({key: tensors[key] for key in keys if files[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def layer_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) // LAYERS


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"n_routed_experts": 256, "moe_intermediate_size": 32, "first_k_dense_replace": 0}
    folder = tiny.save_model("deepseek_v3", tmp_path_factory.mktemp("model"), num_hidden_layers=LAYERS, **sizes)
    split_into_files(folder, layer_bytes(folder) / FILES_PER_LAYER)
    return folder


@pytest.fixture(scope="module")
def output(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("output")
    in_process.quantize(model, folder, **JOB)
    return folder


@pytest.fixture(autouse=True)
def sizes_to_scale(model, monkeypatch):
    scale = layer_bytes(model) / REAL_LAYER_BYTES
    for module, name in [
        (node_cache, "_LEAST_BLOCK_BYTES"),
        (node_cache, "_MOST_BLOCK_BYTES"),
        (range_reader, "_MOST_SPAN_BYTES"),
        (range_reader, "_MOST_GAP_BYTES"),
    ]:
        monkeypatch.setattr(module, name, int(getattr(module, name) * scale))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub() as server:
        point_client_at(server, monkeypatch, tmp_path / "cache")
        server.latency = 0.05
        yield server


def per_layer(command, requests):
    print(f"\n{command}: {requests / LAYERS:.1f} requests a layer")
    return requests / LAYERS


@pytest.mark.slow
def test_a_job_on_the_hub(hub, model, output, tmp_path):
    hub.add("lab/model", files_of(model))
    hub.quota = 12
    in_process.quantize("lab/model", tmp_path / "out", **JOB)
    assert digests(tmp_path / "out") == digests(output)
    assert per_layer("quantize, hub", hub.requests.total()) < MOST_REQUESTS_PER_LAYER
    assert hub.bytes_sent.total() < 1.1 * sum(map(len, files_of(model).values()))
    assert hub.refusals
    assert hub.most_open_downloads > 4


@pytest.mark.slow
def test_a_job_on_google_cloud_storage(model, output, tmp_path):
    with StorageProcess() as process:
        storage = process.Storage()
        source = storage.upload(model, "model")
        storage.answer_429(every=60)
        in_process.quantize(source, tmp_path / "out", **JOB)
        counts = storage.request_counts()
    assert digests(tmp_path / "out") == digests(output)
    assert counts.pop("refused")
    assert per_layer("quantize, gs://", counts.total()) < MOST_BUCKET_REQUESTS_PER_LAYER


@pytest.mark.slow
def test_a_job_on_s3(bucket, model, output, tmp_path, caplog):
    source = bucket.upload(model, "model")
    with caplog.at_level(logging.INFO, "werkzeug"):
        in_process.quantize(source, tmp_path / "out", **JOB)
    assert digests(tmp_path / "out") == digests(output)
    requests = sum(record.name == "werkzeug" for record in caplog.records)
    assert 0 < per_layer("quantize, s3://", requests) < MOST_BUCKET_REQUESTS_PER_LAYER


@pytest.mark.slow
def test_an_export_from_the_hub(hub, output, tmp_path):
    hub.add("lab/output", files_of(output))
    for source, name in (("lab/output", "remote"), (output, "local")):
        rayquant.export(source, tmp_path / name, format="dense")
    assert digests(tmp_path / "remote") == digests(tmp_path / "local")
    assert per_layer("export, hub", hub.requests.total()) < MOST_REQUESTS_PER_LAYER


def test_verify_takes_one_request_for_each_file(hub, output):
    hub.add("lab/output", files_of(output))
    rayquant.verify("lab/output")
    assert hub.bytes_sent["model-00001-of-00001.safetensors"] == next(output.glob("*.safetensors")).stat().st_size
    assert hub.requests["resolve"] < 2 * len(files_of(output))
