"""The headers of safetensors files. Knowing where each tensor lies lets us read a slice, or copy it unparsed."""

import hashlib
import json
import math
import secrets
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from rayquant.errors import RayquantError, first_line
from rayquant.storage import Folder
from rayquant.storage.folder import patiently

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
COPY_BYTES = 16 << 20

# safetensors' name -> torch's name, and bytes per element
DTYPES = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "U16": ("uint16", 2),
    "U32": ("uint32", 4),
    "U64": ("uint64", 8),
    "I16": ("int16", 2),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "I32": ("int32", 4),
    "F32": ("float32", 4),
    "I64": ("int64", 8),
    "F64": ("float64", 8),
}


class Shaped:
    dtype: str
    shape: tuple[int, ...]

    @property
    def item_bytes(self) -> int:
        return DTYPES[self.dtype][1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


@dataclass(frozen=True)
class Spec(Shaped):
    """A tensor that is yet to be stored."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Entry(Shaped):
    """Where one tensor is stored."""

    folder: Folder
    file: str
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Padding(NamedTuple):
    """An axis, counted from the last, consists of equal blocks. Each gets zeros at its end, for `size` in all."""

    axis: int
    blocks: int
    size: int


@dataclass(frozen=True)
class Part:
    """A safetensors file that a task wrote in the work directory. Each attempt has its own name, so none changes."""

    file: str
    sha256: str

    @classmethod
    def write(cls, folder: Folder, stem: str, content: bytes) -> "Part":
        part = cls(f"{stem}-{secrets.token_hex(8)}.safetensors", hashlib.sha256(content).hexdigest())
        folder.write(part.file, content, durable=False)
        return part

    @patiently
    def is_intact(self, folder: Folder) -> bool:
        if not folder.has(self.file):
            return False
        digest = hashlib.sha256()
        with folder.open(self.file) as file:
            while chunk := file.read_buffer(COPY_BYTES):
                digest.update(chunk)
        return digest.hexdigest() == self.sha256


@patiently
def read_header(folder: Folder, name: str) -> dict[str, Entry]:
    if not folder.has(name):
        raise RayquantError(f"{folder / name} is missing.")
    with folder.open(name) as file:
        size, length = file.size(), int.from_bytes(file.read(8), "little")
        if not 0 < length <= min(MAX_HEADER_BYTES, size - 8):
            raise RayquantError(f"{folder / name} is truncated or is not a safetensors file.")
        try:
            entries = {
                key: Entry(folder, name, 8 + length + spec["data_offsets"][0], spec["dtype"], tuple(spec["shape"]))
                for key, spec in json.loads(file.read(length)).items()
                if key != "__metadata__"
            }
            needed = max((entry.offset + entry.nbytes for entry in entries.values()), default=0)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RayquantError(f"{folder / name} has a header that cannot be read ({first_line(error)}).") from None
    if needed > size:
        raise RayquantError(f"{folder / name} is truncated: it has {size:,} bytes of {needed:,}.")
    return entries


def read_headers(folder: Folder, names: Iterable[str]) -> dict[str, Entry]:
    """The tensors of several files. Where a key repeats, the later file has it."""
    with ThreadPoolExecutor(16) as threads:
        headers = threads.map(lambda name: read_header(folder, name), names)
        return {key: entry for header in headers for key, entry in header.items()}


def read_json(folder: Folder, name: str) -> dict:
    try:
        content = json.loads(folder.read(name))
    except FileNotFoundError:
        raise RayquantError(f"{folder / name} is missing.") from None
    except ValueError as error:
        raise RayquantError(f"{folder / name} is not valid JSON ({first_line(error)}).") from None
    if not isinstance(content, dict):
        raise RayquantError(f"{folder / name} does not hold a JSON object.")
    return content


def read_model_headers(folder: Folder) -> dict[str, Entry]:
    """Every tensor of a Hugging Face checkpoint, from the files that transformers would read."""
    if folder.has(SINGLE_FILE):
        return read_header(folder, SINGLE_FILE)
    if not folder.has(INDEX_FILE):
        raise RayquantError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}; only safetensors weights are read.")
    files = read_json(folder, INDEX_FILE).get("weight_map", {})
    entries = read_headers(folder, sorted(set(files.values())))
    if missing := sorted(files.keys() - entries.keys()):
        raise RayquantError(f"{folder / INDEX_FILE} lists {missing[0]}, which {files[missing[0]]} does not hold.")
    return entries


def encode_header(entries: Mapping[str, Shaped]) -> bytes:
    """The header of a file that holds these tensors back to back, in this order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, entry in entries.items():
        header[key] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [offset, offset + entry.nbytes]}
        offset += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
