"""From what the user calls a model to its folder: a local one, one in a bucket, or a commit on the Hugging Face hub."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rayquant.errors import RayquantError, first_line
from rayquant.formats.containers.safetensors import INDEX_FILE, SINGLE_FILE, read_index
from rayquant.storage import Folder

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# Copies of the weights for other frameworks, and what training leaves behind.
_NOT_DOWNLOADED = [
    *(f"*.{suffix}" for suffix in ("bin", "pt", "pth", "ckpt", "h5", "msgpack", "gguf", "tflite", "ot", "onnx*")),
    "*.distcp",
    "consolidated*.safetensors",
    "checkpoint-*/*",
    "original/*",
    "onnx/*",
]


class Location(NamedTuple):
    folder: Folder
    commit: str | None = None
    """Of a hub model."""


def is_hub_id(model: str | os.PathLike[str]) -> bool:
    return bool(_HUB_ID.fullmatch(str(model))) and not Folder.at(model).has("")


def locate(model: str | os.PathLike[str], download: bool, revision: str | None = None) -> Location:
    """Without `download`, or if it is too large for the cache's disk, a hub model is read in ranges as it is needed."""
    if is_hub_id(model):
        return _on_hub(str(model), download, revision)
    folder = Folder.at(model)
    if folder.is_file():
        raise RayquantError(f"{folder} is a file; give the folder that holds config.json and the weights.")
    if not folder.has(""):
        raise RayquantError(f"The model folder {folder if folder.service else model} does not exist.")
    if revision:
        raise RayquantError(f"Only a model on the hub has a revision, and {folder} is a folder.")
    return Location(folder)


def needs_no_download(model: str | os.PathLike[str], revision: str | None) -> bool:
    """Whether the hub's cache has all the weights of a revision as it is now."""
    if not is_hub_id(model):
        return False
    from rayquant.storage.hub_client import hub

    is_cached = False
    # `locate` reports a name that is not valid, and falls back on the cache if the hub does not answer.
    with suppress(Exception):
        is_cached = _has_cached_weights(str(model), revision)
        if is_cached:
            # A branch may have moved on since it was cached.
            is_cached = _has_cached_weights(str(model), hub.model_info(str(model), revision=revision).sha)
    return is_cached


def _on_hub(model: str, download: bool, revision: str | None) -> Location:
    from rayquant.storage.hub_client import constants, hub

    try:
        if constants.HF_HUB_OFFLINE or (download and _fits_cache(model, revision)):
            folder = Folder.at(hub.snapshot_download(model, revision=revision, ignore_patterns=_NOT_DOWNLOADED))
            return Location(folder, Path(folder.path).name)
        commit = hub.model_info(model, revision=revision).sha or revision or "main"
        return Location(Folder.on_hub(constants.ENDPOINT, model, commit), commit)
    # The hub client raises its own errors, its HTTP library's and the file system's.
    except Exception as error:
        wanted = f"its revision {revision}" if revision else "it"
        reason = first_line(error)
        raise RayquantError(f"{model} is not a folder, and the hub did not provide {wanted} ({reason}).") from None


def _fits_cache(model: str, revision: str | None = None) -> bool:
    from huggingface_hub.utils import filter_repo_objects

    from rayquant.storage.hub_client import constants, hub

    if _has_cached_weights(model, revision):
        return True
    tree = hub.list_repo_tree(model, recursive=True, revision=revision)
    files = filter_repo_objects(tree, ignore_patterns=_NOT_DOWNLOADED, key=lambda file: file.path)
    size = sum(getattr(file, "size", 0) for file in files if not _cached(model, file.path, revision))
    return size < (Folder.at(constants.HF_HUB_CACHE).free_bytes() or 0) / 2


def _has_cached_weights(model: str, revision: str | None) -> bool:
    index = _cached(model, INDEX_FILE, revision)
    weight_files = set(read_index(Folder.at(index.parent), INDEX_FILE).values()) if index else {SINGLE_FILE}
    return all(_cached(model, name, revision) for name in weight_files)


def _cached(model: str, name: str, revision: str | None) -> Path | None:
    from rayquant.storage.hub_client import hub

    path = hub.try_to_load_from_cache(model, name, revision=revision)
    return Path(path) if isinstance(path, str) else None
