import json

import pytest

from rayquant import RayquantError
from rayquant.calibration.rows import Vocabulary, read_rows
from rayquant.pipeline.sizing import cut_shards

VOCABULARY = Vocabulary(100, 4096, lambda text, special: [1] * special + [int(word) for word in text.split()])


@pytest.fixture
def read(tmp_path):
    def rows(content, name="data.jsonl", samples=10, seq_len=None, spare=0):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found = read_rows(tmp_path / name, VOCABULARY, samples, seq_len, spare)
        return [[row.tolist() for row in part] for part in found] if spare else [r.tolist() for r in found.calibration]

    return rows


def test_ids_are_used_as_they_are_and_text_gets_special_tokens(read):
    long = [7] * 3000
    assert read([{"input_ids": [5, 2, 2]}, {"text": "8 9"}, {"input_ids": long}]) == [[5, 2, 2], [1, 8, 9], long]


def test_padding_is_dropped(read):
    assert read([{"input_ids": [2, 5, 6, 2, 2], "attention_mask": [0, 1, 1, 1, 0]}]) == [[5, 6, 2]]


def test_long_rows_are_split_and_samples_is_a_limit(read):
    assert read([{"input_ids": [3, 4, 5, 6, 7]}], seq_len=2) == [[3, 4], [5, 6], [7]]
    assert read([{"input_ids": [n]} for n in range(9)], samples=2, spare=3) == [[[0], [1]], [[2], [3], [4]]]


def test_text_windows_are_evenly_spaced_and_spare_ones_are_others(read):
    text = " ".join(map(str, range(21)))
    assert read(text, "a.txt", samples=3, seq_len=2, spare=1) == [[[0, 1], [8, 9], [18, 19]], [[2, 3]]]
    assert read("3 4 5", "a.txt", seq_len=2) == [[3, 4], [5]]


def test_files_as_people_save_them(read):
    assert read(b'\xef\xbb\xbf{"text": "3"}\r\n\r\n  \r\n{"text": ""}\r\n{"input_ids": [4]}', "A.JSONL") == [
        [1, 3],
        [4],
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "3"}\n{"text": ', r"data.jsonl, line 2, is not valid JSON"),
        ("[" * 100_000, "line 1, is not valid JSON"),
        ([{"text": "3"}, {"input_ids": [3, 100]}], "line 2, has the token id 100, outside the vocabulary of 100"),
        ([{"input_ids": [-1]}], "token id -1"),
        ([{"input_ids": [[3]]}], "not a list of whole numbers"),
        ([{"input_ids": [3], "attention_mask": [1, 1]}], "attention_mask"),
        ([{"prompt": "3"}], "line 1, is not an object with a 'text'"),
        ([{"text": "\ud83d"}], "surrogate"),
        ("\n\n", "holds no tokens"),
        ('{"text": "3"}'.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_data_is_named(read, content, message):
    with pytest.raises(RayquantError, match=message):
        read(content)


def test_shards_hold_every_row_once_and_batches_need_no_padding():
    lengths = [3, 64, 64, 500, 64, 3, 17, 64, 64]
    shards = cut_shards(lengths, batch_tokens=128, shard_tokens=200)
    batches = [batch for shard in shards for batch in shard.batches]
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    assert all(len({lengths[row] for row in batch}) == 1 for batch in batches)
    assert [shard.tokens for shard in shards] == [500, 128, 192, 23]
