"""Time whole commands one after another, ours and other tools', and print a Markdown table.

python scripts/benchmark.py MODEL ROWS.jsonl rayquant:gptq llmcompressor:gptq \\
    --python llmcompressor=VENV/bin/python --group-size 64 --asymmetric --text test.txt

Seconds run from the start of a process to its exit, so ours include starting and stopping Ray. Memory is the highest
total, over a command's processes, of their proportional set sizes, which count a shared page once.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import rayquant

SAMPLE_SECONDS = 1.0


def command_for(tool: str, method: str, out: Path, args: argparse.Namespace) -> list[str]:
    shared = [args.model, str(out), "--calibration", str(args.rows), "--method", method]
    shared += ["--bits", str(args.bits), "--group-size", str(args.group_size), *["--asymmetric"] * args.asymmetric]
    if tool == "rayquant":
        rows = len(args.rows.read_text().splitlines())
        return [sys.executable, "-m", "rayquant", "quantize", *shared, "--samples", str(rows)]
    pythons = dict(pair.split("=", 1) for pair in args.python)
    return [pythons.get(tool, sys.executable), str(Path(__file__).with_name("run_peer.py")), tool, *shared]


def memory_of(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total


def measure(command: list[str], log: Path) -> tuple[float, int]:
    """Seconds and peak bytes."""
    started, peak = time.perf_counter(), 0
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        while True:
            with suppress(psutil.TimeoutExpired):
                if process.wait(SAMPLE_SECONDS):
                    raise SystemExit(f"{' '.join(command)} failed:\n{log.read_text()[-2000:]}")
                return time.perf_counter() - started, peak
            peak = max(peak, memory_of(process))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("rows", type=Path, help="JSON Lines of input_ids, which every tool calibrates on")
    parser.add_argument("runs", nargs="+", metavar="TOOL:METHOD")
    parser.add_argument("--python", action="append", default=[], metavar="TOOL=PATH", help="where a tool is installed")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--asymmetric", action="store_true")
    parser.add_argument("--text", type=Path, action="append", default=[], help="add a column with the KL on this file")
    parser.add_argument("--keep", type=Path, help="leave the checkpoints and logs in this folder")
    args = parser.parse_args()
    header = ["Tool", "Method", "Seconds", "Peak GiB", *(f"KL {text.stem}" for text in args.text)]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for tool, method in (run.split(":") for run in args.runs):
            out = folder / f"{tool}-{method}"
            if out.exists():
                raise SystemExit(f"{out} exists, and resuming it would not time a whole run.")
            seconds, peak = measure(command_for(tool, method, out, args), out.with_suffix(".log"))
            kls = [f"{rayquant.evaluate(args.model, out, text=text).scores.kl:.4f}" for text in args.text]
            print(f"| {' | '.join([tool, method, f'{seconds:.0f}', f'{peak / 2**30:.2f}', *kls])} |", flush=True)


if __name__ == "__main__":
    main()
