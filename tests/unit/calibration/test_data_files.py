"""Every format gives the same rows, however it was saved, or an error that says where to look."""

import io
import json
import random
from itertools import islice

import pytest
from calibration_data import ASSISTANT, BOS, EOS, USER, read, saved, stored

from rayquant import RayquantError
from rayquant.calibration.readers import data_file, json_records, locating
from rayquant.calibration.readers.data_file import DataFile
from rayquant.calibration.readers.records import file_records

FORMATS = ["jsonl", "json", "csv", "tsv", "parquet", "arrow", "feather"]
TEXTS = [{"id": 1, "text": "3 4\n5"}, {"id": 2, "text": None}, {"id": 3, "text": "6"}]
ROWS = [[BOS, 3, 4, 5], [BOS, 6]]


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_holds_every_kind_of_row(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    chat = [{"role": "user", "content": "3"}, {"role": "assistant", "content": "4"}]
    assert read(saved(path, TEXTS)) == ROWS
    assert read(saved(path, [{"Input_IDs": [3, 4, 2], " attention_mask": [1, 1, 0]}])) == [[3, 4]]
    assert read(saved(path, [{"prompt": "9", "messages": chat}])) == [[BOS, USER, 3, ASSISTANT, 4, EOS]]
    assert read(saved(path, [{"text": "9", "Body": "7"}]), column="body") == [[BOS, 7]]


@pytest.mark.parametrize("codec", ["gz", "bz2", "xz", "zst", "lz4"])
def test_every_format_may_be_compressed(tmp_path, codec):
    assert [read(saved(tmp_path / f"a.{suffix}.{codec}", TEXTS)) for suffix in FORMATS] == [ROWS] * len(FORMATS)
    assert read(saved(tmp_path / f"a.txt.{codec}", "3 4")) == [[3, 4]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("A.JSONL", '\ufeff{"text": "3 4\\n5"}\r\n\r\n  \r\n{"text": ""}\r\n{"Text": "6"}'),
        ("array.jsonl", json.dumps(TEXTS)),
        ("indented array.jsonl", json.dumps(TEXTS, indent=2)),
        ("floats.jsonl", '{"input_ids": [1.0, 3.0, 4.0, 5.0]}\n[1, 6]'),
        ("lines.json", '{"text": "3 4 5"}\n\n{"text": "6"}\n'),
        ("indented.json", '{\n "text": "3 4 5"\n}\n{\n "text": "6"\n}'),
        ("strings.json", '\ufeff\r\n["3 4 5",\r\n\r\n"6"]\r\n'),
        ("pandas.json", json.dumps([row | {"score": float("nan"), "hash": 2**70} for row in TEXTS])),
        ("floats.json", '[{"input_ids": [1.0, 3.0, 4.0, 5.0]}, [1, 6]]'),
        ("wrapped.json", json.dumps({"version": 1, "data": TEXTS})),
        ("excel.CSV", '\ufeff\r\n \r\nID, Text \r\n1,"3 4\r\n5"\r\n\r\n,\r\n  \r\n2,6'),
        ("semicolons.csv", '"id, new";text\n1,5;3 4 5\n2;6\n'),
        ("titled.csv", "Report,\n\nid,text\n1,3 4 5\n2,6\n"),
        ("declared.csv", "sep=;\nid;text\n1;3 4 5\n2;6\n"),
        ("spaced.csv", 'id, text\n1, "3 4\n5"\n2, 6\n'),
        ("pandas.csv", ",text\n0,3 4 5\n1,6\n"),
        ("mac.csv", 'text\r"3 4\r5"\r\r6\r'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(saved(tmp_path / name, content)) == ROWS


def test_text_as_people_save_it(tmp_path):
    assert read(saved(tmp_path / "a.corpus", "\ufeff3\r\n\r\n4\r5")) == [[3, 4, 5]]


def test_one_column_needs_no_quotes(tmp_path):
    assert read(saved(tmp_path / "a.csv", "text\n3 , 4\nNA\n")) == [[BOS, 3, 0, 4], [BOS, 0]]


@pytest.mark.parametrize("size", [1, 7, 50])
def test_rows_survive_any_cut_between_blocks(tmp_path, monkeypatch, size):
    monkeypatch.setattr(json_records, "_BLOCK_CHARACTERS", size)
    rows = [{"text": '3\n"\n' * (n % 5) + str(n), "note": "a,\nb"} for n in range(3, 60)]
    spaced = "\n" * 3 + stored("a.csv", rows).decode().replace('b"\r\n', 'b"\r\n \r\n')
    assert read(saved(tmp_path / "a.csv", spaced)) == read(saved(tmp_path / "a.json", rows)) == read(rows)


@pytest.mark.parametrize("name", [f"a.{suffix}" for suffix in [*FORMATS, "jsonl.lz4", "arrow.lz4"]])
def test_only_the_start_of_a_large_file_is_read(name):
    class Counted(io.BytesIO):
        def read(self, size=-1):
            sizes.append(len(block := super().read(size)))
            return block

        read1 = read

    sizes, noise = [], random.Random(0)
    content = stored(name, [{"text": noise.randbytes(400).hex()} for _ in range(10_000)])
    assert len(list(islice(file_records(DataFile(name, lambda: Counted(content)), None, 0), 5))) == 5
    assert 0 < sum(sizes) < len(content) / 3


def test_text_that_looks_like_a_missing_value_is_kept(tmp_path):
    texts = [": NaN", 'a": NaN', "NaN"]
    (file,) = locating.local_files(str(saved(tmp_path / "a.json", json.dumps(texts))))
    assert [record.value for record in json_records.json_records(file, None)] == texts


def test_a_bad_end_of_an_array_fails_no_row_before_it(tmp_path):
    assert read(saved(tmp_path / "a.json", '["3", "4", oops'), samples=2) == [[BOS, 3], [BOS, 4]]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "arrow"])
@pytest.mark.parametrize("content", [{"text": "3"}, {"messages": [{"role": "user", "content": "3"}]}])
def test_images_in_a_column_are_counted(tmp_path, suffix, content):
    image = {"bytes": "pixels" * 100, "path": None}
    rows = [content | {"image": image, "videos": [image] * 2}, content | {"image": None, "videos": []}]
    remarks = []
    assert len(read(saved(tmp_path / f"a.{suffix}", rows), notify=remarks.append)) == 2
    assert [remark.partition(" from")[0] for remark in remarks] == ["Dropped 3 images or other files"]


def test_a_folder_is_read_in_order_of_names(tmp_path):
    saved(tmp_path / "b" / "data.arrow", [{"text": "5"}])
    saved(tmp_path / "a.jsonl.gz", [{"text": "3"}])
    saved(tmp_path / "c.txt", "6\n7")
    saved(tmp_path / "empty.csv", "")
    for aside in ("README.md", "b/state.json", "b/dataset_info.json", ".cache/a.jsonl", "._a.csv", "load.py"):
        (tmp_path / aside).parent.mkdir(exist_ok=True)
        (tmp_path / aside).write_text("{9")
    assert read(tmp_path) == [[BOS, 3], [BOS, 5], [BOS, 6, 7]]


def test_a_folder_of_texts_is_one_text(tmp_path):
    saved(tmp_path / "a.txt", "3 4 5")
    saved(tmp_path / "b.md", "6 7 8")
    assert read(tmp_path, samples=2, seq_len=2) == [[3, 4], [7, 8]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "3"}\n{"text": ', "a.jsonl, line 2, is not valid JSON"),
        ("a.jsonl", "[" * 100_000, "line 1, is not valid JSON"),
        ("a.jsonl", [{"text": "3"}, {"input_ids": [3, 100]}], "line 2, has the token id 100, outside the vocabulary"),
        ("a.jsonl", [{"input_ids": [-1]}], "token id -1"),
        ("a.jsonl", [{"input_ids": [[3]]}], "not a list of whole numbers"),
        ("a.jsonl", [{"input_ids": [3.5]}], "not a list of whole numbers"),
        ("a.csv", "text\n3\0\n", "line 2, has a NUL character"),
        ("a.jsonl", [{"input_ids": [True]}], "not a list of whole numbers"),
        ("a.jsonl", [{"input_ids": [3], "attention_mask": [1, 1]}], "attention_mask"),
        ("a.jsonl", [{"prompt": "3"}], r"line 1, has no text, .* only \['prompt'\]"),
        ("a.jsonl", [{"text": 3}], "should have a string as its text"),
        ("a.jsonl", [{"text": "\ud83d"}], "surrogate"),
        ("a.jsonl", "\n\n", "holds no tokens"),
        ("a.jsonl", '{"text": "3"}'.encode("utf-16"), "line 1, is not UTF-8"),
        ("a.json", '[\n"3",\n{"text" "4"}]', "a.json, line 3, is not valid JSON"),
        ("a.json", '["3"\n"4"]', "line 2, is not valid JSON .*after array element"),
        ("a.json", " \n", "holds no tokens"),
        ("a.json", '["3",', "line 1, is not valid JSON"),
        ("a.json", '["3", 4]', "line 1, row 2, should have text, token ids or messages"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", b'[\n"caf\xe9"]', "line 2, is not UTF-8"),
        ("a.json", '["3"]'.encode("utf-16"), "line 1, is not UTF-8"),
        ("a.txt", b"3\n4\ncaf\xe9", "a.txt, line 3, is not UTF-8"),
        ("a.txt", "3 4".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", " \n", "holds no tokens"),
        ("a.csv", "id,text\n\n1,3\n2,4,5\n", "a.csv, row 4, has 3 fields, and the header has 2"),
        ("a.csv", 'id,text\n1,"3\n2,4\n', "row 2, opens a quote that is never closed"),
        ("a.csv", 'text,id\n3,1\n"4,2\n', "row 3, opens a quote that is never closed"),
        ("a.csv", b"text\n3\ncaf\xe9", "line 3, is not UTF-8"),
        ("a.csv", "input_ids\n[3 4]", "row 2, has a string as its input_ids that is not a list in JSON"),
        ("a.csv", "id,kind,body\n1,text,3\n", "row 1, which is taken for the header, has no text"),
        ("a.csv", "body\n3\n4\n", r"row 1, which is taken for the header, has no text, .* only \['body'\]"),
        ("a.csv", "text\n", "holds no tokens"),
        ("a.csv", "\n \n", "holds no tokens"),
        ("a.csv", "text" + "," * 5000, "limit of 4,096 columns"),
        ("a.parquet", [{"input_ids": [3]}] * 2 + [{"input_ids": [3, None]}], "a.parquet, row 3, has input_ids"),
        ("a.parquet", [{"body": "3"}], r"a.parquet has no text, .* only \['body'\]"),
        ("a.parquet", "text", "a.parquet cannot be read as Parquet"),
        ("a.arrow", "text", "a.arrow cannot be read as Arrow"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_data_is_named(tmp_path, name, content, message):
    with pytest.raises(RayquantError, match=message):
        read(saved(tmp_path / name, content))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "3 " * 60, "line 1, is longer than the limit of 100 characters"),
        ("a.csv", "text\n" + "3 " * 60, "line 2, is longer than the limit"),
        ("a.csv", 'text\n3\n"' + "3\n" * 60, "line 52, is longer than the limit"),
        ("a.txt", "3 " * 60, "More than the limit of 100 characters would be read"),
    ],
    ids=["header", "row", "open quote", "text"],
)
def test_a_row_or_text_past_the_limit_is_refused(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(data_file, "MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr(data_file, "MAX_TEXT_CHARACTERS", 100)
    assert len(read(saved(tmp_path / "short rows.csv", "text\n" + "3\n" * 120))) == 120
    with pytest.raises(RayquantError, match=message):
        read(saved(tmp_path / name, content), samples=10**9)


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_holds_instructions_and_completions(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    alpaca = [{"Instruction": "3", "input": "4", "output": "5"}, {"Instruction": "6", "input": "", "output": "7"}]
    assert read(saved(path, alpaca)) == [[BOS, USER, 3, 4, ASSISTANT, 5, EOS], [BOS, USER, 6, ASSISTANT, 7, EOS]]
    assert read(saved(path, [{"prompt": "3", "completion": " 4"}])) == [[BOS, 3, 4]]
    turns = {"prompt": [{"role": "user", "content": "3"}], "completion": [{"role": "assistant", "content": "4"}]}
    assert read(saved(path, [turns])) == [[BOS, USER, 3, ASSISTANT, 4, EOS]]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.xz", "a.parquet.zst"])
def test_a_cut_download_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(stored(name, TEXTS)[:-30])
    with pytest.raises(RayquantError, match=f"{name} cannot be read as"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("module", "limit", "name", "message"),
    [
        (data_file, "MAX_ROW_CHARACTERS", "a.jsonl", "line 1, is longer than the limit"),
        (data_file, "MAX_ROW_CHARACTERS", "a.json", "is longer than the limit"),
        (data_file, "MAX_UNPACKED_BYTES", "a.parquet.gz", "unpacks to more than the limit"),
        (locating, "MAX_FOLDER_FILES", "a.jsonl", "limit of 10 files"),
    ],
)
def test_limits_are_enforced(tmp_path, monkeypatch, module, limit, name, message):
    monkeypatch.setattr(module, limit, 10)
    for copy in range(11):
        saved(tmp_path / f"{copy}{name}", TEXTS * 3)
    with pytest.raises(RayquantError, match=message):
        read(tmp_path)
