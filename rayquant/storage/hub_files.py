"""The files of a repository on the Hugging Face hub. Importing its client takes a while, so this is imported late."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import HfFileSystem
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from rayquant.storage.hub_client import constants

_PARTIAL_CONTENT = 206


class HubFiles(HfFileSystem):
    def open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        """Reads exactly what is asked for."""
        return super().open(path, mode, **options | {"cache_type": "none"})

    def read_into(self, path: str, offset: int, buffer: memoryview) -> int:
        """In one request, without a second copy in memory."""
        filled = 0
        with self._response(path, range=f"bytes={offset}-{offset + len(buffer) - 1}") as response:
            if offset and response.status_code != _PARTIAL_CONTENT:
                raise PermissionError(f"{self.endpoint} does not serve parts of files; download the model first")
            for chunk in response.iter_bytes():
                wanted = chunk[: len(buffer) - filled]
                buffer[filled : filled + len(wanted)] = wanted
                filled += len(wanted)
                if len(wanted) < len(chunk):
                    break
        return filled

    def chunks(self, path: str, chunk_bytes: int) -> Iterator[bytes]:
        with self._response(path) as response:
            yield from response.iter_bytes(chunk_bytes)

    @contextmanager
    def _response(self, path: str, **headers: str) -> Iterator[Any]:
        """The client waits out a rate limit."""
        headers = build_hf_headers(token=self.token, headers=headers)
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", self.url(path), headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            yield response

    # The client's own three take any error, such as a rate limit, to mean that nothing is there.
    def exists(self, path: str, **options: Any) -> bool:
        return self._kind(path, **options) is not None

    def isdir(self, path: str) -> bool:
        return self._kind(path) == "directory"

    def isfile(self, path: str) -> bool:
        return self._kind(path) == "file"

    def _kind(self, path: str, **options: Any) -> str | None:
        try:
            return str(self.info(path, **options)["type"])
        except FileNotFoundError:
            return None
