"""Writing the output behind the work. Tensors are copied as bytes, in small pieces, and config.json comes last."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import torch
from pyarrow import NativeFile

from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import torch_dtype
from rayquant.formats.tensor_files import COPY_BYTES, INDEX_FILE, Entry, encode_header, read_headers
from rayquant.models.config import without_quantization
from rayquant.pipeline.layout import Layout
from rayquant.pipeline.model_facts import module_of
from rayquant.pipeline.source import Source
from rayquant.pipeline.work_directory import Commit
from rayquant.storage import PARTIAL_SUFFIX, Folder

_SHARD_NAME = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
WRITERS = 4


class Assembler:
    """Writes each shard as soon as all that it holds is committed. A resumed job writes them all again."""

    def __init__(self, layout: Layout, source: Source, work: Folder, out: Folder, shard_bytes: int) -> None:
        self.layout, self.source, self.work, self.out = layout, source, work, out
        shards = cut_shards(layout.module_bytes, shard_bytes)
        self._waiting = {
            f"model-{number:05d}-of-{len(shards):05d}.safetensors": (modules, self._layers_needed(modules))
            for number, modules in enumerate(shards, start=1)
        }
        self._modules: dict[str, dict[str, Entry]] = {}
        self._add(layout.passed)
        self._committed: set[int | None] = set()
        self._writes: dict[str, Future[dict[str, int]]] = {}
        self._threads, self._is_stopped = ThreadPoolExecutor(WRITERS), threading.Event()

    def __enter__(self) -> Self:
        for name in self.out.names():
            if name.endswith(PARTIAL_SUFFIX) or _SHARD_NAME.fullmatch(name):
                self.out.remove(name)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopped.set()
        self._threads.shutdown(cancel_futures=True)

    def add(self, layer: int | None, commit: Commit) -> None:
        """Also raises what has gone wrong with any shard so far."""
        self._add(read_headers(self.work, [part.file for part in commit.parts]))
        self._committed.add(layer)
        for name, (modules, needed) in list(self._waiting.items()):
            if needed <= self._committed:
                del self._waiting[name]
                self._writes[name] = self._threads.submit(self._write, name, self._take(modules))
        for write in filter(Future.done, self._writes.values()):
            write.result()

    def finish(self) -> None:
        """Wait for the shards, and write their index and the side files."""
        assert not self._waiting
        for module in self._modules:
            raise RayquantError(f"{self.work} holds {module}, which this job does not write; remove it and run again.")
        shards = {name: write.result() for name, write in self._writes.items()}
        files = dict(sorted((key, name) for name, sizes in shards.items() for key in sizes))
        size = sum(sum(sizes.values()) for sizes in shards.values())
        _write_json(self.out, INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": files})
        for name in self.source.side_files():
            self.source.folder.copy(name, self.out)

    def _layers_needed(self, modules: Sequence[str]) -> set[int | None]:
        layers = set(map(self.layout.facts.layer_of, modules))
        return layers if None in self.layout.conversions else layers - {None}

    def _add(self, entries: Mapping[str, Entry]) -> None:
        for key, entry in entries.items():
            self._modules.setdefault(module_of(key), {})[key] = entry

    def _take(self, modules: Sequence[str]) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for module in modules:
            held = self._modules.pop(module, {})
            if module in self.layout.scope.quantized and not held.keys() - {f"{module}.bias"}:
                raise RayquantError(f"{self.work} holds no result for {module}; remove it and run again.")
            entries |= sorted(held.items())
        # Wider elements first, so that every tensor is aligned without gaps.
        return dict(sorted(entries.items(), key=lambda item: -item[1].item_bytes))

    def _write(self, name: str, entries: Mapping[str, Entry]) -> dict[str, int]:
        self.out.create(name, partial(self._fill, entries))
        return {key: entry.nbytes for key, entry in entries.items()}

    def _fill(self, entries: Mapping[str, Entry], stream: NativeFile) -> None:
        stream.write(encode_header(entries))
        for key, entry in entries.items():
            dtype = torch_dtype(entry)
            # No actor may have looked at the tensors that pass through, so they are checked for NaN here.
            is_checked = entry.folder == self.source.folder and dtype.is_floating_point and entry.item_bytes > 1
            for start in range(0, entry.nbytes, COPY_BYTES):
                if self._is_stopped.is_set():
                    raise CancelledError
                chunk = bytearray(min(COPY_BYTES, entry.nbytes - start))
                entry.folder.read_into(entry.file, entry.offset + start, chunk)
                if is_checked and torch.frombuffer(chunk, dtype=dtype).amax().isnan():
                    raise RayquantError(f"The tensor {key} holds NaN values.")
                stream.write(chunk)


def write_config(out: Folder, source: Source, quantization: dict[str, Any] | None) -> None:
    declared = {"quantization_config": quantization} if quantization else {}
    _write_json(out, "config.json", without_quantization(source.config) | declared)


def cut_shards(module_bytes: Mapping[str, int], shard_bytes: int) -> list[list[str]]:
    """In the order of the layers, with a module's tensors in one file."""
    shards: list[list[str]] = []
    room = 0
    for module in sorted(module_bytes, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(8), name)):
        if not shards or module_bytes[module] > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(module)
        room -= module_bytes[module]
    return shards


def _write_json(out: Folder, name: str, content: dict[str, Any]) -> None:
    out.write(name, (json.dumps(content, indent=2) + "\n").encode())
