import io
import random
import socket
import subprocess
import sys
import zipfile

import datasets
import in_process
import pytest
import tiny
from calibration_data import BOS, SOURCES, as_first_release, read, stored
from hub_server import COMMIT, running_hub
from huggingface_hub import HfFileSystem, constants

from rayquant import RayquantError
from rayquant.calibration.readers.locating import check_sources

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
    "org/named": ({"my_train.jsonl.gz": 3, "test/a.jsonl": 4, "more/train.jsonl": 5}, None),
    "org/shards": ({"data/web-00000-of-00002.parquet": 3, "data/web-00001-of-00002.parquet": 4}, None),
    "org/plain": ({"a.jsonl.zst": 3}, None),
    "org/bad-card": ({"a.jsonl": 3}, [{"config_name": "default", "data_files": [{"split": "train"}]}]),
    "org/gated": ({"a.parquet": 3}, None),
}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with running_hub() as hub:
        # What HF_ENDPOINT and the like set when the libraries are imported.
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        url = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.endpoint)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
        HfFileSystem.clear_instance_cache()
        for name, (files, configs) in REPOSITORIES.items():
            hub.add(name, with_words(files) | {"README.md": b"9", "requirements.txt": b"9", "load.py": b"9"}, configs)
        hub.add("org/script", {"load.py": b"9"})
        hub.gated.add("org/gated")
        yield hub


@pytest.fixture(autouse=True)
def only_the_hub_is_contacted(monkeypatch):
    others = []
    look_up = socket.getaddrinfo

    def only_loopback(host, *rest, **how):
        if host != "127.0.0.1":
            others.append(host)
            raise socket.gaierror(host)
        return look_up(host, *rest, **how)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert not others


def with_words(files):
    return {file: stored(file, [{"text": str(word)}]) for file, word in files.items()}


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
        ("hf://datasets/org/languages/fr:validation", [6]),
        ("org/named:test", [4]),
        ("org/named:more:train", [5]),
        ("org/shards:web", [3, 4]),
        ("hf://datasets/org/plain", [3]),
    ],
)
def test_a_name_picks_its_files(location, words):
    assert read(location) == [[BOS, word] for word in words]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"data/train-00000-of-00001.parquet": 3, "raw/train.jsonl": 4}, [3]),
        ({"train/a.jsonl": 3, "test/held_out_from_train.jsonl": 4}, [3]),
        ({"config.json": 3, "corpus.jsonl": 4}, [4]),
        ({"a.parquet": 3, "b.parquet": 4, "stats.json": 5}, [3, 4]),
        ({"part-00000-of-00002.parquet": 3, "part-00001-of-00002.parquet": 4}, [3, 4]),
        ({"corpus.jsonl": 3, "Dev-notes.jsonl": 4}, [4, 3]),
    ],
)
def test_without_a_card_the_files_are_those_that_datasets_picks(hub, files, words):
    hub.add("org/bare", with_words(files))
    assert read("org/bare:train") == [[BOS, word] for word in words]


def test_a_cards_options_for_reading_apply(hub):
    hub.add(
        "org/piped", {"a.csv": b"id|text\n1|3 4\n"}, [{"config_name": "default", "data_files": "*.csv", "sep": "|"}]
    )
    assert read("org/piped:train") == [[BOS, 3, 4]]
    standalone = b"configs:\n- {config_name: inner, data_files: a.json, field: rows}"
    hub.add("org/nested", {"a.json": b'{"rows": [{"text": "5"}]}', ".huggingface.yaml": standalone})
    assert read("org/nested:inner:train") == [[BOS, 5]]


def test_an_archive_on_the_hub_is_read(hub):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("a.jsonl", '{"text": "3"}\n')
    hub.add("org/zipped", {"data.zip": content.getvalue()})
    assert read("org/zipped:train") == [[BOS, 3]]


def test_a_script_is_never_run_and_the_files_beside_it_can_be_named(hub):
    hub.add("org/old", with_words({"a.jsonl": 3}) | {"old.py": b"raise SystemExit"})
    with pytest.raises(RayquantError, match=r"scripts are no longer supported.*a pattern"):
        read("org/old:train")
    assert read("hf://datasets/org/old/*.jsonl") == [[BOS, 3]]


def test_a_card_cannot_name_files_elsewhere(hub, tmp_path):
    (tmp_path / "private.jsonl").write_text('{"text": "3"}')
    for elsewhere in (str(tmp_path / "private.jsonl"), f"{hub.endpoint}/a.jsonl", "../../a.jsonl"):
        files = [{"split": "train", "path": [elsewhere]}]
        hub.add("org/prying", {}, [{"config_name": "default", "data_files": files}])
        with pytest.raises(RayquantError, match="names files outside its repository"):
            read("org/prying:train")


def test_datasets_is_imported_only_for_the_hub():
    program = "import sys, rayquant.calibration.rows; sys.exit('datasets' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_only_rows_that_are_open_to_all_may_be_published(hub, models, tmp_path):
    rows = tiny.random_rows()[:20]
    hub.add("org/ids", {"a.jsonl": stored("a.jsonl", [{"input_ids": row} for row in rows])})
    settings = {"calibration": "org/ids:train", "samples": 2, "group_size": 32, "stop_after_layer": 0}
    assert (
        in_process.quantize(models("phi3"), tmp_path / "a", **settings).planner.data.public_checks(None) == rows[2:18]
    )
    hub.private.add("org/ids")
    assert in_process.quantize(models("phi3"), tmp_path / "b", **settings).planner.data.public_checks(None) == []


def test_a_first_release_job_goes_on_where_other_files_are_picked_now(hub, models, tmp_path):
    def add_rows(seed):
        hub.add("org/ids", {"a.jsonl": stored("a.jsonl", [{"input_ids": row} for row in tiny.random_rows(seed)])})

    settings = {"calibration": "org/ids:train", "samples": 2, "group_size": 32}
    add_rows(0)
    with as_first_release():
        in_process.quantize(models("phi3"), tmp_path / "old", stop_after_layer=0, **settings)
    in_process.quantize(models("phi3"), tmp_path / "new", stop_after_layer=0, **settings)
    add_rows(1)
    done = in_process.quantize(models("phi3"), tmp_path / "old", **settings)
    assert done.summary.finished
    assert "gives other rows" in " ".join(done.planner.cautions())
    with pytest.raises(RayquantError, match="the calibration data changed"):
        in_process.quantize(models("phi3"), tmp_path / "new", **settings)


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
        ("org/chat:train", "has no split 'train', only test_sft, train_sft, train_gen"),
        ("org/languages:train", "needs ',subset=' after its name, with one of en, fr, all"),
        ("org/languages:de:train", "has no subset 'de'"),
        ("org/script:train", "has no data files"),
        ("hf://datasets/org/plain/b.jsonl", "has no data files"),
        ("hf://datasets/org/plain/*.csv", "has no data files"),
        ("hf://datasets/org/plain/*.zst:train", "both files and a split"),
        ("org/bad-card:train", "The datasets library cannot read"),
    ],
)
def test_a_bad_choice_is_named_before_data_is_fetched(hub, location, message):
    with pytest.raises(RayquantError, match=message):
        read(location)
    assert set(hub.bytes_sent) <= {"README.md"}


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("org/nothing:train", "The hub has no data set hf://datasets/org/nothing"),
        ("hf://datasets/org/chat@v2", "names a revision that the hub does not have"),
        ("hf://datasets/org/languages/en,subset=en", "both a path and a subset"),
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
