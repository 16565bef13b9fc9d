"""Writing the output behind the work. Tensors are copied as bytes, in small pieces, and config.json comes last."""

from collections.abc import Mapping, Sequence
from typing import Any

from rayquant.errors import RayquantError
from rayquant.formats import adapter
from rayquant.formats.tensor_files import Entry, read_headers
from rayquant.models.config import without_quantization
from rayquant.pipeline import shards
from rayquant.pipeline.layout import Layout
from rayquant.pipeline.model_facts import module_of
from rayquant.pipeline.source import Source
from rayquant.pipeline.work_directory import Commit
from rayquant.storage import Folder


class Assembler:
    """Writes each shard as soon as all that it holds is committed. A resumed job writes them all again."""

    def __init__(
        self, layout: Layout, source: Source, work: Folder, writer: shards.ShardWriter, shard_bytes: int
    ) -> None:
        self.layout, self.source, self.work, self.writer = layout, source, work, writer
        files = shards.cut_shards(layout.module_bytes, shard_bytes)
        self._waiting = {name: (modules, self._layers_needed(modules)) for name, modules in files.items()}
        self._modules: dict[str, dict[str, Entry]] = {}
        self._adapter: dict[str, Entry] = {}
        self._add(layout.passed)
        self._committed: set[int | None] = set()

    def add(self, layer: int | None, commit: Commit) -> None:
        """Also raises what has gone wrong with any shard so far."""
        self._add(read_headers(self.work, [part.file for part in commit.parts]))
        self._committed.add(layer)
        for name, (modules, needed) in list(self._waiting.items()):
            if needed <= self._committed:
                del self._waiting[name]
                self.writer.start(name, self._take(modules))
        self.writer.raise_failure()

    def finish(self) -> None:
        assert not self._waiting
        for module in self._modules:
            raise RayquantError(f"{self.work} holds {module}, which this job does not write; remove it and run again.")
        self.writer.finish(self.source, self._adapter)

    def _layers_needed(self, modules: Sequence[str]) -> set[int | None]:
        layers = set(map(self.layout.facts.layer_of, modules))
        return layers if None in self.layout.conversions else layers - {None}

    def _add(self, entries: Mapping[str, Entry]) -> None:
        for key, entry in entries.items():
            (self._adapter if adapter.is_adapters(key) else self._modules.setdefault(module_of(key), {}))[key] = entry

    def _take(self, modules: Sequence[str]) -> dict[str, shards.Pending]:
        entries: dict[str, Entry] = {}
        for module in modules:
            held = self._modules.pop(module, {})
            if module in self.layout.scope.quantized and not held.keys() - {f"{module}.bias"}:
                raise RayquantError(f"{self.work} holds no result for {module}; remove it and run again.")
            entries |= sorted(held.items())
        # No actor may have looked at the tensors that pass through.
        return {key: shards.copied(key, entry, entry.folder == self.source.folder) for key, entry in entries.items()}


def write_config(out: Folder, source: Source, quantization: dict[str, Any] | None, untied: bool = False) -> None:
    config = without_quantization(source.config)
    for part in filter(None, (config, config.get("text_config")) if untied else ()):
        part["tie_word_embeddings"] = False
    shards.write_json(out, "config.json", config | ({"quantization_config": quantization} if quantization else {}))
