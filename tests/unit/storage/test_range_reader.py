"""Merged reads of remote files, against a stand-in for the hub."""

import os
import random

import pytest
from hub_server import COMMIT, point_client_at, running_hub

from rayquant import RayquantError
from rayquant.storage import Folder, range_reader
from rayquant.storage.range_reader import ByteRange, RangeReader

CONTENT = random.Random(0).randbytes(100_000)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(range_reader, "_MOST_SPAN_BYTES", 10_000)
    monkeypatch.setattr(range_reader, "_MOST_GAP_BYTES", 100)
    with running_hub() as server:
        point_client_at(server, monkeypatch, tmp_path)
        server.add("lab/model", {"weights": CONTENT})
        server.folder = Folder.on_hub(server.endpoint, "lab/model", COMMIT)
        yield server


def ranges_at(hub, starts, size=300):
    return [ByteRange(hub.folder, "weights", start, size) for start in starts]


def check_reads(reader, ranges):
    for one in ranges:
        buffer = bytearray(one.size)
        reader.read_into(one.folder, one.file, one.start, buffer)
        assert buffer == CONTENT[one.start : one.stop]


def test_neighbours_are_merged_and_wide_gaps_are_not_fetched(hub):
    hub.latency = 0.3
    ranges = ranges_at(hub, [*range(0, 25_000, 350), 90_000])
    check_reads(RangeReader(ranges), ranges)
    assert hub.requests["resolve"] == 3 + 1
    assert hub.bytes_sent["weights"] == ranges[-2].stop + 300
    assert hub.most_open_downloads > 1


@pytest.mark.parametrize("kept_bytes", [0, 25_000, 10**6])
def test_any_reads_in_any_order_give_the_stored_bytes(hub, kept_bytes):
    pick = random.Random(0)
    reader = RangeReader(ranges_at(hub, pick.sample(range(90_000), 12), size=6000), kept_bytes)
    check_reads(reader, ranges_at(hub, pick.sample(range(80_000), 8), size=15_000))


def test_without_room_on_disk_reads_are_direct(hub, monkeypatch):
    def refuse(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    ranges = ranges_at(hub, [0, 300])
    check_reads(RangeReader(ranges), ranges)
    assert hub.requests["resolve"] == 2


def test_a_failed_fetch_is_made_anew(hub):
    ranges = ranges_at(hub, [0])
    reader = RangeReader(ranges)
    hub.mishaps["resolve"] = [403]
    with pytest.raises(OSError, match="403"):
        check_reads(reader, ranges)
    check_reads(reader, ranges)


def test_a_range_past_the_end_is_refused(hub):
    ranges = ranges_at(hub, [len(CONTENT) - 5])
    with pytest.raises(RayquantError, match="weights is truncated"):
        check_reads(RangeReader(ranges), ranges)
