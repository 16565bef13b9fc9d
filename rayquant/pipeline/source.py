"""The checkpoint to quantize: where it is, what it holds, and how to tell whether it has changed."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from rayquant.errors import RayquantError, first_line
from rayquant.formats import adapter
from rayquant.formats.tensor_files import INDEX_FILE, Entry, Padding, encode_header, read_json, read_model_headers
from rayquant.storage import Folder

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# Copies of the weights for other frameworks, and what training leaves behind.
_OTHER_WEIGHTS = [
    *(f"*.{suffix}" for suffix in ("bin", "pt", "pth", "ckpt", "h5", "msgpack", "gguf", "tflite", "ot", "onnx*")),
    "consolidated*.safetensors",
    "original/*",
    "onnx/*",
]
_WEIGHTS = [*_OTHER_WEIGHTS, "*.safetensors", "*.index.json"]
# Loaders prefer these two to the quantization_config in config.json.
_REWRITTEN = ["config.json", "quantize_config.json", "quant_config.json", "rayquant*"]


@dataclass(frozen=True)
class Source:
    folder: Folder
    config: dict[str, Any]
    entries: dict[str, Entry]
    fingerprints: dict[str, str]
    """By file name. Nobody hashes 700 GB to resume, so weights are known by revision, or by header, size and time."""
    trusted: bool = False
    """Whether code that comes with it may run."""
    paddings: Mapping[str, Padding] = field(default_factory=dict)
    """The weights that are read wider than they are stored. `config` then has the new widths."""

    @classmethod
    def open(cls, model: str | os.PathLike[str], download: bool, trusted: bool = False) -> "Source":
        """A folder, or a model on the Hugging Face hub. Without `download`, that is read in ranges as it is needed."""
        folder, revision = Folder.at(model), None
        if folder.is_file():
            raise RayquantError(f"{model} is a file; give the folder that holds config.json and the weights.")
        if not folder.has(""):
            folder, revision = _on_hub(str(folder if folder.service else model), download)
        config, entries = read_json(folder, "config.json"), read_model_headers(folder)
        entries |= adapter.own_entries(folder) if config.get("quantization_config") else {}
        fingerprints = {"config.json": _digest(json.dumps(config, sort_keys=True).encode())}
        by_file: dict[str, dict[str, Entry]] = {}
        for key, entry in entries.items():
            by_file.setdefault(entry.file, {})[key] = entry
        for name, held in by_file.items():
            fingerprints[name] = revision or _digest(encode_header(held) + _stamp(folder, name))
        return cls(folder, config, entries, fingerprints, trusted)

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

    def side_files(self) -> list[str]:
        """Tokenizer, templates, licence and the like. Hidden files, and folders with other weights, are left out."""
        files = [name for name in self.folder.files() if not re.search(r"(^|/)\.", name)]
        other_models = {name.partition("/")[0] for name in files if _matches(name, [*_WEIGHTS, "*/rayquant.json"])}
        return [name for name in files if name.partition("/")[0] not in other_models and not _matches(name, _REWRITTEN)]

    def unread_weights(self) -> list[str]:
        return [name for name in self.folder.names() if name.endswith(".safetensors") and name not in self.fingerprints]


def _on_hub(model: str, download: bool) -> tuple[Folder, str]:
    """The model's folder and revision. One that is too large for the cache's disk is not downloaded."""
    if not _HUB_ID.fullmatch(model):
        raise RayquantError(f"The model folder {model} does not exist.")
    import huggingface_hub as hub
    from huggingface_hub import constants

    try:
        if not constants.HF_HUB_OFFLINE and not (download and _fits_cache(model)):
            revision = hub.model_info(model).sha or "main"
            return Folder.on_hub(constants.ENDPOINT, model, revision), revision
        folder = Folder.at(hub.snapshot_download(model, ignore_patterns=_OTHER_WEIGHTS))
        return folder, Path(folder.path).name
    # The hub client raises its own errors, its HTTP library's and the file system's.
    except Exception as error:
        raise RayquantError(f"{model} is not a folder, and the hub did not provide it ({first_line(error)}).") from None


def _fits_cache(model: str) -> bool:
    import huggingface_hub as hub
    from huggingface_hub import constants

    def cached(name: str) -> Path | None:
        return Path(path) if isinstance(path := hub.try_to_load_from_cache(model, name), str) else None

    index = cached(INDEX_FILE)
    if all(map(cached, set(json.loads(index.read_bytes())["weight_map"].values()) if index else ["model.safetensors"])):
        return True
    files = (file for file in hub.list_repo_tree(model, recursive=True) if not _matches(file.path, _OTHER_WEIGHTS))
    size = sum(getattr(file, "size", 0) for file in files if not cached(file.path))
    return size < (Folder.at(constants.HF_HUB_CACHE).free_bytes() or 0) / 2


def _stamp(folder: Folder, name: str) -> bytes:
    info = folder.info(name)
    return f"{info.size} {info.mtime_ns}".encode()


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
