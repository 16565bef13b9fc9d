"""Every file that a job reads or writes goes through a `Folder`."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pyarrow import NativeFile, fs

from rayquant.errors import RayquantError

PARTIAL_SUFFIX = ".partial"
_FILESYSTEM = fs.LocalFileSystem()


@dataclass(frozen=True)
class Folder:
    """A folder that every node sees under the same absolute path. It need not exist yet."""

    path: str

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        if "://" in str(location):
            raise RayquantError(f"{location} is a URI, and only local or mounted folders are supported.")
        return cls(str(Path(location).expanduser().resolve()))

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self._path_of(name))

    def is_within(self, other: "Folder") -> bool:
        return Path(self.path).is_relative_to(other.path)

    def is_file(self) -> bool:
        return bool(_FILESYSTEM.get_file_info(self.path).is_file)

    def has(self, name: str) -> bool:
        return bool(self.info(name).type != fs.FileType.NotFound)

    def info(self, name: str) -> fs.FileInfo:
        return _FILESYSTEM.get_file_info(self._path_of(name))

    def names(self) -> list[str]:
        """The files and folders directly inside."""
        return sorted(info.base_name for info in self._list(recursive=False))

    def files(self) -> list[str]:
        """Every file at any depth, by its path from here."""
        return sorted(info.path.removeprefix(f"{self.path}/") for info in self._list(recursive=True) if info.is_file)

    def open(self, name: str) -> NativeFile:
        return _FILESYSTEM.open_input_file(self._path_of(name))

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return bytes(file.read())

    @contextmanager
    def create(self, name: str, *, durable: bool = True) -> Iterator[NativeFile]:
        """Write a file that appears whole or not at all. Files checked by hash need not be `durable`."""
        path = self._path_of(name)
        partial = f"{path}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
        _FILESYSTEM.create_dir(path.rpartition("/")[0])
        try:
            with _FILESYSTEM.open_output_stream(partial, compression=None) as stream:
                yield stream
            if durable:
                with Path(partial).open("rb") as written:
                    os.fsync(written)
            _FILESYSTEM.move(partial, path)
        finally:
            with suppress(FileNotFoundError):
                _FILESYSTEM.delete_file(partial)

    def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        with self.create(name, durable=durable) as stream:
            stream.write(content)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and keep other jobs on this machine out. The lock ends with the process."""
        _FILESYSTEM.create_dir(self.path)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RayquantError(f"Another rayquant job is using {self}.") from None
            yield
        finally:
            os.close(descriptor)

    def remove(self, name: str = "") -> None:
        """Delete a file or folder inside, or with no name this folder, if it is there."""
        path = self._path_of(name)
        with suppress(FileNotFoundError):
            (_FILESYSTEM.delete_file if self.info(name).is_file else _FILESYSTEM.delete_dir)(path)

    def _path_of(self, name: str) -> str:
        return f"{self.path}/{name}" if name else self.path

    def _list(self, recursive: bool) -> list[fs.FileInfo]:
        return list(_FILESYSTEM.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)))
