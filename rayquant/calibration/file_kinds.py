"""What a file's name says about its content."""

import re
from pathlib import PurePath
from typing import Literal, NamedTuple

from rayquant.errors import RayquantError

Format = Literal["text", "JSON", "JSON Lines", "CSV", "Parquet", "Arrow"]

FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".md": "text",
    ".json": "JSON",
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".csv": "CSV",
    ".tsv": "CSV",
    ".parquet": "Parquet",
    ".arrow": "Arrow",
    ".feather": "Arrow",
}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_ARCHIVES = {".zip", ".tar", ".tgz", ".7z", ".rar"}
_SPREADSHEETS = {".xlsx", ".xls", ".ods"}
# What people and the datasets library keep beside the data.
_NOT_DATA = re.compile(r"(readme|licen[cs]e)\.(md|txt)|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)


class FileKind(NamedTuple):
    suffix: str
    """In lower case, and under that of the compression."""
    codec: str | None

    @classmethod
    def of(cls, name: str) -> "FileKind":
        path = PurePath(name.lower())
        codec = _CODECS.get(path.suffix)
        return cls(PurePath(path.stem).suffix if codec else path.suffix, codec)

    @property
    def format(self) -> Format:
        return FORMATS.get(self.suffix, "text")


def check_kind(name: str) -> None:
    suffix = FileKind.of(name).suffix
    if suffix in _ARCHIVES:
        raise RayquantError(f"{name} is an archive; unpack it and give the file or folder that it holds.")
    if suffix in _SPREADSHEETS:
        raise RayquantError(f"{name} is a spreadsheet; save it as CSV.")


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__"))


def is_data_file(relative_name: str) -> bool:
    """Whether a file that is found in a folder or a hub repository is read."""
    path = PurePath(relative_name)
    is_aside = any(map(is_hidden, path.parts)) or _NOT_DATA.fullmatch(path.name)
    return FileKind.of(path.name).suffix in FORMATS and not is_aside
