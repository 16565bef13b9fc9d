"""The weight files of an output. They are written as a stream, so no more than a few tensors are in memory."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from threading import Event
from typing import Any, NamedTuple, Self

import torch
from pyarrow import NativeFile

from rayquant.errors import RayquantError
from rayquant.formats import adapter
from rayquant.formats.checkpoint import torch_dtype
from rayquant.formats.tensor_files import COPY_BYTES, INDEX_FILE, Entry, Shaped, encode_header
from rayquant.pipeline.source import Source
from rayquant.storage import PARTIAL_SUFFIX, Folder

_SHARD_NAME = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
_WIDEST_BYTES, _WRITERS = 8, 4


class Pending(NamedTuple):
    """A tensor whose bytes are made only when its turn comes."""

    spec: Shaped
    chunks: Callable[[], Iterable[object]]


def copied(key: str, entry: Entry, is_checked: bool) -> Pending:
    """With `is_checked`, for a tensor that nobody else has looked at, NaN is refused."""
    dtype = torch_dtype(entry)

    def chunks() -> Iterator[bytearray]:
        for start in range(0, entry.nbytes, COPY_BYTES):
            chunk = bytearray(min(COPY_BYTES, entry.nbytes - start))
            entry.folder.read_into(entry.file, entry.offset + start, chunk)
            is_float = dtype.is_floating_point and entry.item_bytes > 1
            if is_checked and is_float and torch.frombuffer(chunk, dtype=dtype).amax().isnan():
                raise RayquantError(f"The tensor {key} holds NaN values.")
            yield chunk

    return Pending(entry, chunks)


def as_bytes(tensor: torch.Tensor) -> object:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()


def cut_shards(module_bytes: Mapping[str, int], shard_bytes: int) -> dict[str, list[str]]:
    """The modules of each file, in the order of the layers. A module's tensors stay together."""
    shards: list[list[str]] = []
    room = 0
    for module in sorted(module_bytes, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(8), name)):
        if not shards or module_bytes[module] > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(module)
        room -= module_bytes[module]
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": one for number, one in enumerate(shards, start=1)}


class ShardWriter:
    """Writes several files at once. Leaving its context abandons those that are unfinished."""

    def __init__(self, out: Folder) -> None:
        self.out, self._threads, self._is_stopped = out, ThreadPoolExecutor(_WRITERS), Event()
        self._writes: dict[str, Future[dict[str, int]]] = {}

    def __enter__(self) -> Self:
        remove_shards(self.out)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopped.set()
        self._threads.shutdown(cancel_futures=True)

    def start(self, name: str, tensors: Mapping[str, Pending]) -> None:
        self._writes[name] = self._threads.submit(_write_shard, self.out, name, tensors, self._is_stopped)

    def raise_failure(self) -> None:
        """Of any file so far."""
        for write in filter(Future.done, self._writes.values()):
            write.result()

    def finish(self, source: Source, adapter_entries: Mapping[str, Entry]) -> None:
        """Wait for the shards, and write their index, the adapter if there is one, and the source's side files."""
        sizes = {name: write.result() for name, write in self._writes.items()}
        files = dict(sorted((key, name) for name, own in sizes.items() for key in own))
        total = sum(sum(own.values()) for own in sizes.values())
        write_json(self.out, INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": files})
        _write_adapter(self.out / adapter.FOLDER, adapter_entries)
        for name in source.side_files():
            source.folder.copy(name, self.out)


def _write_shard(out: Folder, name: str, tensors: Mapping[str, Pending], is_stopped: Event) -> dict[str, int]:
    """Returns each tensor's size."""

    def place(key: str) -> int:
        """Those that would misalign the next come last, widest first, so that every tensor is aligned without gaps."""
        spec = tensors[key].spec
        return _WIDEST_BYTES - spec.item_bytes if spec.nbytes % _WIDEST_BYTES else 0

    specs = {key: tensors[key].spec for key in sorted(tensors, key=place)}

    def fill(stream: NativeFile) -> None:
        stream.write(encode_header(specs))
        for key in specs:
            for chunk in tensors[key].chunks():
                if is_stopped.is_set():
                    raise CancelledError
                stream.write(chunk)

    out.create(name, fill)
    return {key: spec.nbytes for key, spec in specs.items()}


def _write_adapter(folder: Folder, entries: Mapping[str, Entry]) -> None:
    """If there are any `entries`, which are named as leaves of their modules."""
    if ranks := {key.rpartition(".")[0]: e.shape[0] for key, e in entries.items() if key.endswith(adapter.DOWN)}:
        tensors = {adapter.peft_key(key): copied(key, entries[key], is_checked=True) for key in sorted(entries)}
        _write_shard(folder, adapter.WEIGHTS_FILE, tensors, Event())
        write_json(folder, adapter.CONFIG_FILE, adapter.describe(ranks))


def remove_shards(out: Folder) -> None:
    for name in out.names():
        if name.endswith(PARTIAL_SUFFIX) or _SHARD_NAME.fullmatch(name) or name == adapter.FOLDER:
            out.remove(name)


def write_json(out: Folder, name: str, content: dict[str, Any]) -> None:
    out.write(name, (json.dumps(content, indent=2) + "\n").encode())
