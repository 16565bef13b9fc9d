"""The checkpoint to quantize: where it is, what it holds, and how to tell whether it has changed."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rayquant.errors import listed
from rayquant.formats import adapter
from rayquant.formats.codecs import modelopt_config
from rayquant.formats.containers.safetensors import Entry, Padding, encode_header, read_model_headers, weight_map_file
from rayquant.formats.json_files import read_json
from rayquant.pipeline.source.files import SourceFiles, stamps_in
from rayquant.pipeline.source.locating import locate
from rayquant.storage import Folder

_LEFT_OUT_NAMED = 20


@dataclass(frozen=True)
class Source:
    folder: Folder
    config: dict[str, Any]
    entries: dict[str, Entry]
    fingerprints: dict[str, str]
    """By file name. Nobody hashes 700 GB to resume, so weights are known by commit, or by header, size and time."""
    files: SourceFiles
    trusted: bool = False
    """Whether code that comes with it may run."""
    paddings: Mapping[str, Padding] = field(default_factory=dict)
    """The weights that are read wider than they are stored. `config` then has the new widths."""
    hub_id: str | None = None
    """What it was opened by, unless that was a folder or a URI."""
    hub_commit: str | None = None
    revision: str | None = None
    """As it was asked for."""

    @classmethod
    def open(
        cls, model: str | os.PathLike[str], download: bool, trusted: bool = False, revision: str | None = None
    ) -> "Source":
        """A folder, or a model on the Hugging Face hub. Without `download`, that is read in ranges as it is needed."""
        folder, commit = locate(model, download, revision)
        stamps = {} if commit else stamps_in(folder)
        config = read_json(folder, "config.json")
        if "quantization_config" not in config and folder.has(modelopt_config.CONFIG_FILE):
            stated = read_json(folder, modelopt_config.CONFIG_FILE)
            config["quantization_config"] = modelopt_config.from_config_file(stated)
        map_file = weight_map_file(folder, config)
        entries = read_model_headers(folder, map_file)
        if config.get("quantization_config"):
            entries |= adapter.own_entries(folder)

        by_file: dict[str, dict[str, Entry]] = {}
        for key, entry in entries.items():
            by_file.setdefault(entry.file, {})[key] = entry
        fingerprints = {"config.json": _digest(json.dumps(config, sort_keys=True).encode())}
        for name, held in by_file.items():
            fingerprints[name] = commit or _digest(encode_header(held) + _size_and_time(folder, name))

        weight_files = tuple(dict.fromkeys([map_file, *by_file]))
        if not commit:
            stamps |= stamps_in(folder, (name for name in weight_files if "/" in name))
        files = SourceFiles(folder, config, weight_files, stamps)
        hub_id = str(model) if commit else None
        return cls(
            folder, config, entries, fingerprints, files, trusted, hub_id=hub_id, hub_commit=commit, revision=revision
        )

    @property
    def is_on_hub(self) -> bool:
        """Whether it is read from there in ranges."""
        return bool(self.hub_id and self.folder.service)

    def downloaded(self) -> "Source":
        """The same commit in the hub's cache, if there is room for it."""
        assert self.hub_id
        # Only a download by a branch's name lets the cache find the model by that name later, and offline.
        source = Source.open(self.hub_id, download=True, trusted=self.trusted, revision=self.revision)
        if source.hub_commit == self.hub_commit:
            return source
        return Source.open(self.hub_id, download=True, trusted=self.trusted, revision=self.hub_commit)

    @property
    def quantization(self) -> dict[str, Any] | None:
        nested = self.config.get("text_config") or {}
        found: dict[str, Any] | None = self.config.get("quantization_config") or nested.get("quantization_config")
        return found

    @property
    def adapter(self) -> Folder | None:
        """The folder of the adapter that is part of it."""
        has_one = f"{adapter.FOLDER}/{adapter.WEIGHTS_FILE}" in self.fingerprints
        return self.folder / adapter.FOLDER if has_one else None

    @property
    def has_tokenizer(self) -> bool:
        return any("tokenizer" in name for name in self.folder.names())

    def name_with(self, *others: object) -> str:
        """Short, and the same only for the same files."""
        return _digest(repr((self.folder, self.fingerprints, others)).encode())[:16]

    def unread_weights(self) -> list[str]:
        return [name for name in self.files.side_files.left_out if name.endswith(".safetensors")]

    def cautions(self) -> Iterator[str]:
        """What of its folder will not be in an output."""
        left_out = self.files.side_files.left_out
        if weights := self.unread_weights():
            start = self.files.weight_files[0]
            yield f"The weights are those of {start}. These are neither read nor copied: {listed(weights)}."
        if "adapter_config.json" in left_out:
            yield "The source's folder also holds a PEFT adapter. It is neither merged into the weights nor copied."
        if others := [name for name in left_out if name not in weights]:
            yield f"Left out, because no loader needs them: {listed(others, _LEFT_OUT_NAMED)}."


def _size_and_time(folder: Folder, name: str) -> bytes:
    info = folder.info(name)
    return f"{info.size} {info.mtime_ns}".encode()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
