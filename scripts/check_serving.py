"""Serve an output in vLLM or SGLang on a GPU, and compare its log-probabilities with those of its dense export.

    python scripts/check_serving.py OUT --engine vllm --python PYTHON --text FILE [--tensor-parallel N]

PYTHON is that of a virtualenv with the engine. The dense model runs in transformers on the CPU, so it must fit there.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers

import rayquant

HOST = "127.0.0.1"
ROWS, LENGTH = 4, 256
# Never through a proxy that the environment names.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def server_command(args: argparse.Namespace, port: int) -> list[str]:
    ranks = str(args.tensor_parallel)
    if args.engine == "vllm":
        own = ["vllm.entrypoints.cli.main", "serve", args.out, "--served-model-name", "out", "--enforce-eager"]
        own += ["--tensor-parallel-size", ranks, "--max-model-len", str(2 * LENGTH)]
    else:
        own = ["sglang.launch_server", "--model-path", args.out, "--tp-size", ranks]
    return [args.python, "-m", *own, "--host", HOST, "--port", str(port)]


@contextmanager
def served(args: argparse.Namespace) -> Iterator[str]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    server, url = subprocess.Popen(server_command(args, port), start_new_session=True), f"http://{HOST}:{port}"
    try:
        deadline = time.monotonic() + args.timeout
        while not is_healthy(url):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{args.engine} did not come up with {args.out}.")
            time.sleep(1)
        yield url
    finally:
        # The engine's workers are in the group that it leads.
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def is_healthy(url: str) -> bool:
    with suppress(OSError), _OPENER.open(f"{url}/health", timeout=30):
        return True
    return False


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with _OPENER.open(request, timeout=600) as response:
        return json.load(response)


def served_logprobs(engine: str, url: str, ids: list[int]) -> list[float]:
    """Of each token but the first."""
    if engine == "vllm":
        body = {"model": "out", "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        places = post(f"{url}/v1/completions", body)["choices"][0]["prompt_logprobs"]
        return [place[str(token)]["logprob"] for token, place in zip(ids[1:], places[1:], strict=True)]
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True, "logprob_start_len": 0}
    return [place[0] for place in post(f"{url}/generate", body)["meta_info"]["input_token_logprobs"][1:]]


def dense_logprobs(out: str, rows: list[list[int]]) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as dense, torch.no_grad():
        rayquant.export(out, dense, format="dense")
        model, found = transformers.AutoModelForCausalLM.from_pretrained(dense), []
        for ids in map(torch.tensor, rows):
            found.append(model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0])
    return torch.cat(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out")
    parser.add_argument("--engine", choices=["vllm", "sglang"], required=True)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--tolerance", type=float, default=0.1, help="for the mean difference, in nats")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for the engine to start")
    args = parser.parse_args()
    ids = transformers.AutoTokenizer.from_pretrained(args.out)(args.text.read_text()[: 20 * ROWS * LENGTH]).input_ids
    if not (rows := [ids[start : start + LENGTH] for start in range(0, len(ids) - 1, LENGTH)][:ROWS]):
        sys.exit(f"{args.text} has too few tokens.")
    wanted = dense_logprobs(args.out, rows)
    with served(args) as url:
        found = torch.tensor([value for row in rows for value in served_logprobs(args.engine, url, row)])
    gaps = (found - wanted).abs()
    print(
        f"Over {len(gaps)} tokens, log-probabilities differ by {gaps.mean():.4f} on average, {gaps.max():.4f} at most."
    )
    sys.exit(0 if gaps.mean() <= args.tolerance else f"That is more than {args.tolerance}.")


if __name__ == "__main__":
    main()
