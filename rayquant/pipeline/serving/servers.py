"""An engine's server, in a Python of its own and on loopback, for as long as it is needed."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import httpx2

from rayquant.errors import RayquantError, first_line
from rayquant.formats.engines import SGLANG, VLLM
from rayquant.formats.engines.commands import ADAPTER_NAME, ServerArguments

_HOST = "127.0.0.1"
_MODEL_NAME = "checkpoint"
_POLL_SECONDS = 0.5
_REQUEST_SECONDS = 600
_STOP_SECONDS = 30
_LOG_TAIL_BYTES = 1 << 16
# Otherwise the engines report usage, and find their own address by connecting toward a public one.
_DEFAULT_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": _HOST, "SGLANG_HOST_IP": _HOST}


class Server(ABC):
    name: str

    def __init__(self, python: str, arguments: ServerArguments) -> None:
        found = shutil.which(python)
        if not found:
            raise RayquantError(f"{python} is not a program; give the Python of a virtualenv that has {self.name}.")
        # Not resolved: a virtualenv's Python is a link.
        self.python = str(Path(found).absolute())
        self.arguments = arguments

    @abstractmethod
    def module_and_arguments(self, context: int) -> list[str]: ...

    @abstractmethod
    def logprobs(self, client: httpx2.Client, row: list[int]) -> list[float]:
        """Of each token but the first."""

    def score(self, rows: list[list[int]], extra_arguments: Sequence[str], timeout: float) -> list[list[float]]:
        """Starts the server, which has `timeout` seconds to come up, and stops it again."""
        with socket.create_server((_HOST, 0)) as probe:
            port = probe.getsockname()[1]
        # A short context leaves a huge model's GPUs enough room for their KV cache.
        own = self.module_and_arguments(context=max(map(len, rows)) + 16)
        command = [self.python, "-m", *own, *extra_arguments, "--host", _HOST, "--port", str(port)]
        with (
            tempfile.NamedTemporaryFile(prefix="rayquant-engine-", suffix=".log", delete=False) as log,
            _running(command, log) as process,
            # Never through a proxy that the environment names.
            httpx2.Client(base_url=f"http://{_HOST}:{port}", timeout=_REQUEST_SECONDS, trust_env=False) as client,
        ):
            self._wait(process, client, timeout, Path(log.name))
            try:
                scores = [self.logprobs(client, row) for row in rows]
            except (httpx2.HTTPError, LookupError, TypeError, ValueError) as error:
                raise RayquantError(f"{self.name} did not score a row ({first_line(error)}); see {log.name}.") from None
        Path(log.name).unlink()
        return scores

    def _wait(self, process: subprocess.Popen[bytes], client: httpx2.Client, timeout: float, log: Path) -> None:
        deadline = time.monotonic() + timeout
        while not _is_healthy(client):
            if process.poll() is not None:
                raise RayquantError(f"{self.name} did not load the checkpoint ({_cause_in(log)}); see {log}.")
            if time.monotonic() > deadline:
                raise RayquantError(f"{self.name} was not up after {timeout:,.0f} s; raise --timeout, or see {log}.")
            time.sleep(_POLL_SECONDS)


class VllmServer(Server):
    name = VLLM

    def module_and_arguments(self, context: int) -> list[str]:
        own = ["--served-model-name", _MODEL_NAME, "--max-model-len", str(context), "--enforce-eager"]
        return ["vllm.entrypoints.cli.main", "serve", *self.arguments.for_vllm(), *own]

    def logprobs(self, client: httpx2.Client, row: list[int]) -> list[float]:
        model = ADAPTER_NAME if self.arguments.adapter_rank else _MODEL_NAME
        request = {"model": model, "prompt": row, "max_tokens": 1, "prompt_logprobs": 0}
        places = _post(client, "/v1/completions", request)["choices"][0]["prompt_logprobs"]
        return [float(place[str(token)]["logprob"]) for token, place in zip(row[1:], places[1:], strict=True)]


class SglangServer(Server):
    name = SGLANG

    def module_and_arguments(self, context: int) -> list[str]:
        return ["sglang.launch_server", *self.arguments.for_sglang()]

    def logprobs(self, client: httpx2.Client, row: list[int]) -> list[float]:
        request = {
            "input_ids": row,
            "sampling_params": {"max_new_tokens": 1},
            "return_logprob": True,
            "logprob_start_len": 0,
            "lora_path": ADAPTER_NAME if self.arguments.adapter_rank else None,
        }
        places = _post(client, "/generate", request)["meta_info"]["input_token_logprobs"]
        return [float(place[0]) for _, place in zip(row[1:], places[1:], strict=True)]


@contextmanager
def _running(command: list[str], log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    environment = _DEFAULT_ENVIRONMENT | dict(os.environ)
    # The engine's workers are in the process group that it leads.
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_healthy(client: httpx2.Client) -> bool:
    try:
        return client.get("/health", timeout=_STOP_SECONDS).is_success
    except httpx2.TransportError:
        return False


def _post(client: httpx2.Client, path: str, request: dict[str, Any]) -> Any:
    return client.post(path, json=request).raise_for_status().json()


def _cause_in(log: Path) -> str:
    """A worker's error comes before the server's own, which only says that a worker failed."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        lines = file.read().decode(errors="replace").strip().splitlines() or ["it printed nothing"]
    return next((line for line in lines if "Error: " in line), lines[-1]).strip()[-400:]
