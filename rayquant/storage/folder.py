import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tenacity
from pyarrow import NativeFile, fs

from rayquant.errors import RayquantError
from rayquant.storage.filesystems import BUCKET_SCHEMES, HUB_SCHEME, Service, bucket_service, filesystem

PARTIAL_SUFFIX = ".partial"
_LASTING_ERRORS = (FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError)


def _may_pass(error: BaseException) -> bool:
    import httpx2  # the hub client's, which a job that meets no error need not load

    if isinstance(response := getattr(error, "response", None), httpx2.Response):
        return response.status_code in (408, 429) or response.is_server_error
    if isinstance(error, httpx2.TimeoutException | httpx2.NetworkError | httpx2.RemoteProtocolError):
        return True
    is_refusal = any(word in str(error) for word in ("ACCESS_DENIED", "NO_SUCH_BUCKET", "Read-only"))
    return isinstance(error, OSError) and not isinstance(error, _LASTING_ERRORS) and not is_refusal


# About 15 seconds in all.
patiently = tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    stop=tenacity.stop_after_attempt(6),
    wait=tenacity.wait_exponential(multiplier=0.5),
    reraise=True,
)


@dataclass(frozen=True)
class Folder:
    """A folder that every node sees under the same name. It need not exist yet."""

    path: str
    service: Service | None = None
    """None for a local or mounted folder."""

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        scheme, is_uri, rest = str(location).partition("://")
        if not is_uri or scheme == "file":
            return cls(str(Path(rest if is_uri else location).expanduser().resolve()))
        if scheme not in BUCKET_SCHEMES:
            raise RayquantError(f"{scheme}:// is not supported; give a folder, or an s3:// or gs:// URI.")
        rest, _, query = rest.partition("?")
        authority, _, key = rest.partition("/")
        if ":" in authority and "@" not in authority:
            raise RayquantError(f"An {scheme}:// URI starts with a bucket, or with KEY:SECRET@ with any / as %2F.")
        service = bucket_service(scheme, authority, query)
        return cls("/".join(filter(None, [service.bucket, *key.split("/")])), service)

    @classmethod
    def on_hub(cls, endpoint: str, repository: str, revision: str) -> "Folder":
        return cls(f"{repository}@{revision}", Service(HUB_SCHEME, options=endpoint))

    def __str__(self) -> str:
        return f"{self.service.scheme}://{self.path}" if self.service else self.path

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, path=self._path_of(name))

    def is_within(self, other: "Folder") -> bool:
        return Path(str(self)).is_relative_to(str(other))

    def is_file(self) -> bool:
        return bool(self.info("").is_file)

    def has(self, name: str) -> bool:
        return bool(self.info(name).type != fs.FileType.NotFound)

    @patiently
    def info(self, name: str) -> fs.FileInfo:
        return self._system.get_file_info(self._path_of(name))

    @patiently
    def listing(self, recursive: bool = False) -> list[fs.FileInfo]:
        return list(self._system.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)))

    def names(self) -> list[str]:
        """The files and folders directly inside."""
        return sorted(info.base_name for info in self.listing())

    def files(self) -> list[str]:
        """Every file at any depth, by its path from here."""
        return sorted(info.path.removeprefix(f"{self.path}/") for info in self.listing(recursive=True) if info.is_file)

    def free_bytes(self) -> int | None:
        """None for a bucket."""
        existing = (path for path in (Path(self.path), *Path(self.path).parents) if path.exists())
        return None if self.service else shutil.disk_usage(next(existing)).free

    def open(self, name: str) -> NativeFile:
        return self._system.open_input_file(self._path_of(name))

    @patiently
    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return bytes(file.read())

    @patiently
    def read_into(self, name: str, offset: int, buffer: Any) -> None:
        with self.open(name) as file:
            file.seek(offset)
            if len(buffer) and file.readinto(buffer) != len(buffer):
                raise RayquantError(f"{self / name} is truncated.")

    @patiently
    def create(self, name: str, fill: Callable[[NativeFile], object], *, durable: bool = True) -> None:
        """Write a file that is left whole or not at all. Files checked by hash need not be `durable`."""
        # An object appears when its stream closes, and renaming it would copy it.
        path = self._path_of(name)
        partial = path if self.service else f"{path}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
        try:
            if not self.service:
                self._system.create_dir(path.rpartition("/")[0])
            with self._system.open_output_stream(partial, compression=None) as stream:
                fill(stream)
            if not self.service:
                if durable:
                    with Path(partial).open("rb") as written:
                        os.fsync(written)
                self._system.move(partial, path)
        except BaseException as error:
            with suppress(OSError):
                self._system.delete_file(partial)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise RayquantError(f"the disk that holds {self} is full.") from error
            raise

    def write(self, name: str, content: bytes, *, durable: bool = True) -> None:
        self.create(name, lambda stream: stream.write(content), durable=durable)

    def copy(self, name: str, destination: "Folder") -> None:
        def fill(stream: NativeFile) -> None:
            with self.open(name) as original:
                shutil.copyfileobj(original, stream, 8 << 20)

        destination.create(name, fill)

    @contextmanager
    def locally(self, wanted: Callable[[str], bool]) -> Iterator[str]:
        """A path for libraries that read only local files. Of a remote folder, the `wanted` files are copied."""
        if not self.service:
            yield self.path
            return
        with tempfile.TemporaryDirectory() as scratch:
            for name in filter(wanted, self.files()):
                self.copy(name, Folder(scratch))
            yield scratch

    @patiently
    def remove(self, name: str = "") -> None:
        """Delete a file or folder inside, or with no name this folder, if it is there."""
        path, kind = self._path_of(name), self._system.get_file_info(self._path_of(name)).type
        # A bucket itself is never ours to delete.
        if kind != fs.FileType.NotFound and "/" in path:
            with suppress(FileNotFoundError):
                (self._system.delete_file if kind == fs.FileType.File else self._system.delete_dir)(path)

    @property
    def _system(self) -> fs.FileSystem:
        return filesystem(self.service)

    def _path_of(self, name: str) -> str:
        if name.startswith("/") or ".." in name.split("/"):
            raise RayquantError(f"{self} names the file {name}, which lies outside it.")
        return f"{self.path}/{name}" if name else self.path
