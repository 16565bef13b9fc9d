"""Time greedy decoding at batch 1 on the CPU: a packed model beside transformers' floats and GPTQModel's back ends.

python scripts/benchmarks/decoding.py SOURCE CHECKPOINT [--gptqmodel VENV/bin/python --backends auto torch_fused]

Each loader gets a process of its own. For GPTQModel, the checkpoint must be in a format that it reads.
"""

import argparse
import os
import subprocess
import sys
import time

import torch

TOKENS = 32


def loaded(loader: str, folder: str) -> torch.nn.Module:
    if loader == "transformers":
        import transformers

        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    if loader == "rayquant":
        import rayquant

        return rayquant.load(folder, device="cpu")
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    import gptqmodel

    return gptqmodel.GPTQModel.load(folder, device="cpu", dtype=torch.bfloat16, backend=loader.split()[-1]).model


@torch.no_grad()
def measure(loader: str, folder: str) -> str:
    """The best of three, since the first may compile or repack."""
    model = loaded(loader, folder)
    times = []
    for _ in range(3):
        started = time.perf_counter()
        model.generate(torch.arange(100, 108)[None], min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
        times.append(time.perf_counter() - started)
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return f"| {loader} | {TOKENS / min(times):.1f} | {size / 2**30:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("checkpoint")
    parser.add_argument("--gptqmodel", metavar="PYTHON")
    parser.add_argument("--backends", nargs="+", default=["auto"])
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        print("\n" + measure(args.only, args.source if args.only == "transformers" else args.checkpoint))
        return
    pythons = dict.fromkeys(["transformers", "rayquant"], sys.executable)
    pythons |= {f"GPTQModel {backend}": args.gptqmodel for backend in args.backends if args.gptqmodel}
    print("| Loader | Tokens a second | GiB of weights |\n|---|---|---|")
    for loader, python in pythons.items():
        run = subprocess.run([python, *sys.argv, "--only", loader], capture_output=True, text=True)
        rows = [line for line in run.stdout.splitlines() if line.startswith(f"| {loader} |")]
        print(rows[0] if rows else f"{loader} failed: {run.stderr[-300:]}", flush=True)


if __name__ == "__main__":
    main()
