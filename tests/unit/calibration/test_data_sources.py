import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from calibration_data import BOS, SOURCES, read, saved
from pydantic import ValidationError

from rayquant import RayquantError
from rayquant.calibration.readers.locating import check_sources
from rayquant.calibration.sources import DataSource

HUB = "hf://datasets/org/name"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, []),
        (Path("a.txt"), [{"location": "a.txt"}]),
        (["a.txt", {"location": "b", "weight": 2}], [{"location": "a.txt"}, {"location": "b", "weight": 2}]),
        ("a,b.csv,weight=0.5,column=body", [{"location": "a,b.csv", "weight": 0.5, "column": "body"}]),
        (HUB, [{"location": HUB}]),
        ("https://huggingface.co/datasets/org/name/", [{"location": HUB}]),
        ("org/name:test", [{"location": HUB, "split": "test"}]),
        ("org/name:en:test,weight=2", [{"location": HUB, "subset": "en", "split": "test", "weight": 2}]),
        ({"location": "org/name", "subset": 2024}, [{"location": HUB, "subset": "2024"}]),
        ("org/name", [{"location": "org/name"}]),
        ("data/a.jsonl:train", [{"location": "data/a.jsonl:train"}]),
    ],
)
def test_sources_are_brought_to_one_form_that_survives_a_dump(given, expected):
    sources = SOURCES.validate_python(given)
    assert [source.model_dump(exclude_defaults=True) for source in sources] == expected
    assert SOURCES.validate_python(SOURCES.dump_python(sources)) == SOURCES.validate_python(sources) == sources


def test_a_file_that_exists_is_never_taken_apart():
    assert read(str(saved(Path("org/a:b,weight=2.txt"), "3"))) == [[3]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (3, "it should be a file"),
        ("", "it should be a file"),
        ([], "the list is empty"),
        ({"3", "4"}, "ordered iterable"),
        ({"train": ["3"]}, "needs a location"),
        ({"location": "a", "wieght": 2}, "Extra inputs"),
        ("a,wieght=2", "no option 'wieght'"),
        ("a,weight=0", "greater than 0"),
        ("a.csv,split=test", "only a hub data set"),
        ("org/name:a,split=b", "given twice"),
        ("hf://org/name", "a hub data set is named"),
        (["3 4"] * 300, "at most 256 sources"),
    ],
)
def test_bad_sources_are_refused(given, message):
    with pytest.raises(ValidationError, match=message):
        SOURCES.validate_python(given)


class Indexed:
    def __getitem__(self, index):
        return ["3", "4"][index]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [{"text": "3", "location": "Oslo"}, {"text": "4", "location": "Lima"}],
        lambda: (text for text in ["3", "4"]),
        lambda: DataSource(location=["3", "4"]),
        lambda: [iter(["3"]), saved(Path("a.jsonl"), [{"text": "4"}])],
        lambda: [(BOS, 3), list(np.array([BOS, 4]))],
        lambda: torch.tensor([[BOS, 3], [BOS, 4]]),
        lambda: [{"input_ids": torch.tensor([[BOS, n]]), "attention_mask": torch.ones(1, 2)} for n in (3, 4)],
        lambda: pa.table({"text": ["3", "4"]}),
        Indexed,
    ],
)
def test_rows_in_memory(make):
    assert read(make()) == [[BOS, 3], [BOS, 4]]


def test_checking_and_dumping_leave_a_generator_unread():
    sources = SOURCES.validate_python(text for text in ["3"])
    check_sources(sources)
    assert SOURCES.dump_json(sources, exclude_defaults=True) == b'[{"location":"<generator in memory>"}]'
    assert read(sources) == [[BOS, 3]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("data/nowhere.txt", r"data/nowhere.txt does not exist\.$"),
        ("org/name", f"org/name does not exist; if it is a hub data set, write {HUB}"),
        ("folder/typo:train", "folder/typo:train does not exist"),
        ("s3://bucket/a.jsonl", "the only addresses that are read"),
        (["Some text. " * 1000], "give it as a row"),
        ("empty.txt", "empty.txt is empty"),
        ("folder", "holds no data files"),
        ("a.tar.gz", "is an archive"),
        ("a.xlsx", "save it as CSV"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_quick_check(given, message):
    Path("folder").mkdir()
    for name in ("empty.txt", "a.tar.gz", "a.xlsx", "folder/a.png"):
        Path(name).touch()
    with pytest.raises(RayquantError, match=message):
        check_sources(SOURCES.validate_python(given))


def test_naming_and_checking_sources_import_little():
    script = (
        "import sys; from rayquant.calibration.sources import *\n"
        "print(*{'numpy', 'pyarrow', 'huggingface_hub'} & set(sys.modules))\n"
        "from rayquant.calibration.readers.locating import check_sources\n"
        "check_sources([DataSource(location='a.txt')]); print(*{'torch', 'transformers'} & set(sys.modules))"
    )
    saved(Path("a.txt"), "3")
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "\n\n"
