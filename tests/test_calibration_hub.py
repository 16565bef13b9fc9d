import random

import pytest
from calibration_data import BOS, SOURCES, read, stored
from hub_server import COMMIT, running_hub
from huggingface_hub import constants

from rayquant import RayquantError
from rayquant.calibration.sources import check_sources

SPLITS = [{"split": name, "path": f"data/{name}-*"} for name in ("test_sft", "train_sft", "train_gen")]
SUBSETS = [
    {"config_name": "en", "data_files": [{"split": "train", "path": ["en/*.jsonl"]}]},
    {"config_name": "fr", "data_dir": "fr"},
    {"config_name": "all", "data_files": "**/train.*"},
]
REPOSITORIES = {
    "org/chat": (
        {"data/test_sft-0.parquet": 3, "data/train_gen-0.parquet": 4, "data/train_sft-0.parquet": 5},
        [{"config_name": "default", "data_files": SPLITS}],
    ),
    "org/languages": ({"en/a.jsonl": 3, "en/old/a.jsonl": 4, "fr/train.csv": 5, "fr/dev.csv": 6}, SUBSETS),
    "org/named": ({"my_train.json.gz": 3, "test/a.arrow": 4, "more/train.feather": 5}, None),
    "org/shards": ({"data/web-00000-of-00002.parquet": 3, "data/web-00001-of-00002.parquet": 4}, None),
    "org/plain": ({"a.jsonl.zst": 3}, None),
    "org/script": ({}, None),
    "org/bad-card": ({"a.jsonl": 3}, [{"data_files": [{"split": "train"}]}]),
    "org/gated": ({"a.parquet": 3}, None),
}


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with running_hub() as hub:
        # What HF_ENDPOINT and the like set when huggingface_hub is imported.
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        url = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for name, (files, configs) in REPOSITORIES.items():
            contents = {file: stored(file, [{"text": str(word)}]) for file, word in files.items()}
            hub.add(name, contents | {"README.md": b"9", "requirements.txt": b"9", "load.py": b"9"}, configs)
        hub.add("org/script", {"load.py": b"9"})
        hub.gated.add("org/gated")
        yield hub


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("hf://datasets/org/chat", [5]),
        ("org/chat:test_sft", [3]),
        (f"hf://datasets/org/chat@{COMMIT}:train_gen", [4]),
        ("hf://datasets/org/chat/data/test_sft-0.parquet", [3]),
        ("hf://datasets/org/chat/data/train_*", [4, 5]),
        ("org/languages,subset=en", [3]),
        ("org/languages:fr:validation", [6]),
        ("org/languages:all:train", [5]),
        ("hf://datasets/org/languages/en", [3, 4]),
        ("hf://datasets/org/named", [5, 3]),
        ("org/named:test", [4]),
        ("org/named:more:train", [5]),
        ("org/shards:web", [3, 4]),
        ("hf://datasets/org/plain", [3]),
    ],
)
def test_a_name_picks_its_files(location, words):
    assert read(location) == [[BOS, word] for word in words]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_only_the_start_of_the_first_file_is_fetched(hub, suffix):
    noise = random.Random(0)
    content = stored(f"a.{suffix}", [{"text": "3", "image": noise.randbytes(500).hex()} for _ in range(10_000)])
    hub.add("org/large", {f"a.{suffix}": content, f"b.{suffix}": content})
    assert read("org/large:train", samples=4) == [[BOS, 3]] * 4
    assert list(hub.bytes_sent) == [f"a.{suffix}"]
    assert hub.bytes_sent.total() < len(content) / 3


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("org/nothing:train", "The hub has no data set hf://datasets/org/nothing"),
        ("hf://datasets/org/chat@v2", "names a revision that the hub does not have"),
        ("org/chat:train", "has no split 'train', only test_sft, train_sft, train_gen"),
        ("org/languages:train", "needs ',subset=' after its name, with one of en, fr, all"),
        ("org/languages:de:train", "has no subset 'de'"),
        ("org/script:train", "has no data files"),
        ("hf://datasets/org/plain/b.jsonl", "has no data files"),
        ("hf://datasets/org/languages/en,subset=en", "both a path and a subset"),
        ("org/bad-card:train", "does not list its files validly"),
    ],
)
def test_a_bad_name_fails_the_quick_check(hub, location, message):
    with pytest.raises(RayquantError, match=message):
        check_sources(SOURCES.validate_python(location))
    assert not hub.bytes_sent


def test_failures_while_reading_name_the_file(hub, monkeypatch):
    hub.add("org/broken", {"a.jsonl": b'"3"\n{'})
    with pytest.raises(RayquantError, match=r"hf://datasets/org/broken/a\.jsonl, line 2,"):
        read("org/broken:train")
    with pytest.raises(RayquantError, match=r"org/gated/a\.parquet is gated"):
        read("org/gated:train")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(RayquantError, match=r"The hub did not provide .*offline"):
        read("org/plain:train")
