"""A tokenizer whose words are their own ids, and the same rows in every file format."""

import bz2
import csv
import gzip
import io
import json
import lzma
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pyarrow as pa
import pyarrow.parquet
import transformers
from pydantic import TypeAdapter
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from rayquant.calibration.rows import Sampling, Vocabulary, read_rows
from rayquant.calibration.sources import Sources

BOS, EOS, RETURN, SYSTEM, USER, ASSISTANT, TOOL = 1, 2, 95, 96, 97, 98, 99
TEMPLATE = "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }}{% endfor %} {{ eos_token }}"
SOURCES = TypeAdapter(Sources)


@cache
def tokenizer(template=TEMPLATE):
    words = ["0", "<s>", "</s>", *map(str, range(3, RETURN)), "\r", "system", "user", "assistant", "tool"]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "0"))
    # A carriage return is a token, so that one which gets through shows.
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [*(pre_tokenizers.Split(space, "removed") for space in " \n"), pre_tokenizers.Split("\r", "isolated")]
    )
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def read(given, spare=0, tokenizer=tokenizer, notify=None, **sampling):
    vocabulary = Vocabulary(100, 4096, tokenizer)
    found = read_rows(SOURCES.validate_python(given), vocabulary, Sampling(**sampling), spare, notify)
    calibration, checks = ([row.tolist() for row in part] for part in found)
    return (calibration, checks) if spare else calibration


@contextmanager
def as_first_release():
    """A job that begins in here reads its rows and stores their digests as the first release did."""
    from rayquant.pipeline.planning import job_data

    with mock.patch.multiple(job_data, read_job_rows=job_data.read_as_first_release, _READING={}):
        yield


def stored(name, rows):
    """The bytes of a file of that name with those rows. Bytes and strings are only compressed."""
    _, suffix, *codec = name.lower().rpartition("/")[2].split(".")
    content = rows if isinstance(rows, bytes | str) else _WRITERS[suffix](rows)
    content = content.encode() if isinstance(content, str) else content
    return _COMPRESSORS[codec[0]](content) if codec else content


def saved(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(stored(path.name, rows))
    return path


def _csv(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows({key: json.dumps(v) if isinstance(v, list) else v for key, v in row.items()} for row in rows)
    return text.getvalue()


def _table(rows, new_writer):
    table = pa.Table.from_pylist(rows)
    with new_writer(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 1000)
    return sink.getvalue()


_COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
}
_WRITERS = {
    "jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows),
    "json": lambda rows: json.dumps(rows, indent=1),
    "csv": _csv,
    "tsv": lambda rows: _csv(rows, "\t"),
    "parquet": lambda rows: _table(rows, pyarrow.parquet.ParquetWriter),
    "arrow": lambda rows: _table(rows, pa.ipc.new_stream),
    "feather": lambda rows: _table(rows, pa.ipc.new_file),
}
