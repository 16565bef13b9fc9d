"""A node's cache of remote files, against a stand-in for the hub that is slow and rations requests."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from hub_server import COMMIT, point_client_at, running_hub

from rayquant import RayquantError
from rayquant.storage import Folder, node_cache
from rayquant.storage.node_cache import NodeCache

TENSOR_BYTES = 500
LAYER_BYTES = 768 * TENSOR_BYTES
CONTENT = random.Random(0).randbytes(8 * LAYER_BYTES + 100)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(node_cache, "_LEAST_BLOCK_BYTES", 1)
    with running_hub() as server:
        point_client_at(server, monkeypatch, tmp_path / "hub")
        server.add("lab/model", {"weights": CONTENT})
        server.folder = Folder.on_hub(server.endpoint, "lab/model", COMMIT)
        yield server


@pytest.fixture
def new_cache(tmp_path):
    return lambda: NodeCache(tmp_path / "cache", 4 * LAYER_BYTES)


def offsets_of(layer):
    """As in a real file, a layer does not begin with a block."""
    return range(100 + layer * LAYER_BYTES, 100 + (layer + 1) * LAYER_BYTES, TENSOR_BYTES)


def read_layer(cache, folder, layer):
    fetched = 0
    for offset in offsets_of(layer):
        buffer = bytearray(TENSOR_BYTES)
        fetched += cache.read_into(folder, "weights", offset, buffer)
        assert buffer == CONTENT[offset : offset + TENSOR_BYTES]
    return fetched


def held_bytes(tmp_path):
    return sum(file.stat().st_size for file in (tmp_path / "cache").iterdir())


def test_eight_actors_fetch_a_layer_once_in_few_requests_despite_a_rate_limit(hub, new_cache):
    hub.latency = 0.02
    hub.mishaps["resolve"] = [429]
    with ThreadPoolExecutor(8) as actors:
        fetched = sum(actors.map(lambda _: read_layer(new_cache(), hub.folder, 1), range(8)))
    assert hub.requests["resolve"] == 7 + 1
    assert fetched == hub.bytes_sent["weights"] == LAYER_BYTES * 7 // 6


def test_a_layers_blocks_are_fetched_side_by_side(hub, new_cache):
    hub.latency = 0.5
    cache = new_cache()
    cache.prefetch((hub.folder, "weights", offset, TENSOR_BYTES) for offset in offsets_of(0))
    read_layer(cache, hub.folder, 0)
    assert hub.requests["resolve"] == 7
    assert hub.most_open_downloads > 4


@pytest.mark.parametrize(("in_use_seconds", "layers_held"), [(0, 4), (1000, 8)])
def test_only_blocks_out_of_use_are_dropped(hub, new_cache, tmp_path, monkeypatch, in_use_seconds, layers_held):
    monkeypatch.setattr(node_cache, "_IN_USE_SECONDS", in_use_seconds)
    for layer in range(8):
        read_layer(new_cache(), hub.folder, layer)
    assert hub.bytes_sent["weights"] == len(CONTENT)
    assert round(held_bytes(tmp_path) / LAYER_BYTES) == layers_held


def test_a_full_disk_is_left_alone(hub, new_cache, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=0))
    buffer = bytearray(10)
    assert new_cache().read_into(hub.folder, "weights", 5, buffer) == 10
    assert (buffer, held_bytes(tmp_path)) == (CONTENT[5:15], 0)


def test_a_range_past_the_end_is_refused(hub, new_cache):
    with pytest.raises(RayquantError, match="weights is truncated"):
        new_cache().read_into(hub.folder, "weights", len(CONTENT) - 5, bytearray(10))
