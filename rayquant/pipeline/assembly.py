"""Writing the output. Tensors are copied as bytes, a few megabytes at a time, and config.json comes last."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pyarrow import NativeFile

from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import torch_dtype
from rayquant.formats.registry import FORMATS
from rayquant.formats.tensor_files import INDEX_FILE, Entry, encode_header, read_headers
from rayquant.pipeline.model_facts import ModelFacts
from rayquant.pipeline.source import Source
from rayquant.pipeline.work_directory import Commit
from rayquant.plan import Recipe
from rayquant.storage import PARTIAL_SUFFIX, Folder

_COPY_BYTES = 8 << 20
_SHARD_NAME = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def output_entries(
    recipe: Recipe, source: Source, facts: ModelFacts, work: Folder, commits: Sequence[Commit]
) -> dict[str, Entry]:
    """Every tensor of the source is either passed through, or replaced by what a layer committed."""
    written = read_headers(work, [part.file for commit in commits for part in commit.parts])
    leaf = FORMATS[recipe.format].CODES if recipe.rounding else "weight"
    if absent := [module for module in facts.linear_shapes() if f"{module}.{leaf}" not in written]:
        raise RayquantError(f"{work} holds no result for {absent[0]}; remove it and run again.")
    replaced = facts.replaced_keys()
    return {key: entry for key, entry in source.entries.items() if key not in replaced} | written


def write_weights(out: Folder, entries: Mapping[str, Entry], source: Source, shard_bytes: int) -> None:
    for name in out.names():
        if name.endswith(PARTIAL_SUFFIX) or _SHARD_NAME.fullmatch(name):
            out.remove(name)
    shards = _cut_shards(entries, shard_bytes)
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        files |= dict.fromkeys(shard, name)
        with out.create(name) as stream:
            stream.write(encode_header(shard))
            for key, entry in shard.items():
                _copy_tensor(key, entry, stream, unchecked=entry.folder == source.folder)
    size = sum(entry.nbytes for entry in entries.values())
    _write_json(out, INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": dict(sorted(files.items()))})


def copy_side_files(out: Folder, source: Source) -> None:
    for name in source.side_files():
        with source.folder.open(name) as original, out.create(name) as copy:
            shutil.copyfileobj(original, copy, _COPY_BYTES)


def write_config(out: Folder, source: Source, quantization: dict[str, Any] | None) -> None:
    _write_json(out, "config.json", source.config | ({"quantization_config": quantization} if quantization else {}))


def _cut_shards(entries: Mapping[str, Entry], shard_bytes: int) -> list[dict[str, Entry]]:
    """In the order of the layers, with a module's tensors in one file."""
    modules: dict[str, list[str]] = {}
    for key in sorted(entries, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(8), key)):
        modules.setdefault(key.rpartition(".")[0], []).append(key)
    shards: list[list[str]] = []
    room = 0
    for keys in modules.values():
        size = sum(entries[key].nbytes for key in keys)
        if not shards or size > room:
            shards.append([])
            room = shard_bytes
        shards[-1] += keys
        room -= size
    # Wider elements first, so that every tensor is aligned without gaps.
    return [{key: entries[key] for key in sorted(keys, key=lambda key: -entries[key].item_bytes)} for keys in shards]


def _copy_tensor(key: str, entry: Entry, stream: NativeFile, unchecked: bool) -> None:
    """No actor has looked at the tensors that pass through, so they are checked for NaN here."""
    dtype = torch_dtype(entry)
    with entry.folder.open(entry.file) as file:
        for start in range(0, entry.nbytes, _COPY_BYTES):
            chunk = bytearray(min(_COPY_BYTES, entry.nbytes - start))
            file.seek(entry.offset + start)
            if file.readinto(chunk) != len(chunk):
                raise RayquantError(f"{entry.folder / entry.file} is truncated.")
            is_float = dtype.is_floating_point and entry.item_bytes > 1
            if unchecked and is_float and torch.frombuffer(chunk, dtype=dtype).amax().isnan():
                raise RayquantError(f"The tensor {key} holds NaN values.")
            stream.write(chunk)


def _write_json(out: Folder, name: str, content: dict[str, Any]) -> None:
    out.write(name, (json.dumps(content, indent=2) + "\n").encode())
