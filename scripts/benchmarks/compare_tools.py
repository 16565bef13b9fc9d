"""Time whole commands one after another, ours and other tools', and then each stage of ours against its floor.

python scripts/benchmarks/compare_tools.py MODEL ROWS.jsonl rayquant:gptq llmcompressor:gptq \\
    --python llmcompressor=VENV/bin/python --group-size 64 --asymmetric --text test.txt --section smollm2-135m

Seconds run from the start of a process to its exit, so ours include starting and stopping Ray. Memory is the highest
total, over a command's processes, of their proportional set sizes, which count a shared page once.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from floors import STAGES, Rates, floors, stage_of
from tables import publish, table

import rayquant
from rayquant.actors.private_cluster import private_cluster
from rayquant.pipeline.planning.planner import Planner
from rayquant.pipeline.source import Source
from rayquant.settings import Settings, parse

# Reading a process's pages holds up its allocations, so memory is sampled seldom.
SAMPLE_SECONDS = 3.0


def settings_for(method: str, args: argparse.Namespace) -> dict:
    scheme = {"bits": args.bits, "group_size": args.group_size, "asymmetric": args.asymmetric}
    return {"calibration": args.rows, "method": method, **scheme}


def command_for(tool: str, method: str, out: Path, args: argparse.Namespace) -> list[str]:
    flags = [args.model, str(out)]
    for name, value in settings_for(method, args).items():
        flags += [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)] if value else []
    if tool == "rayquant":
        own = ["--samples", str(len(args.rows.read_text().splitlines())), "--trace", f"{out}.json"]
        return [sys.executable, "-m", "rayquant", "quantize", *flags, *own]
    pythons = dict(pair.split("=", 1) for pair in args.python)
    return [pythons.get(tool, sys.executable), str(Path(__file__).with_name("run_peer.py")), tool, *flags]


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


def stage_cells(method: str, trace: Path, seconds: float, rates: Rates, args: argparse.Namespace) -> dict[str, str]:
    """For an average actor. Tasks that only move bytes run beside the others, and are left out."""
    samples = len(args.rows.read_text().splitlines())
    settings = parse(Settings, settings_for(method, args) | {"samples": samples})
    planner, cluster = Planner(settings, Source.open(args.model, download=True)), private_cluster(settings)
    head = planner.model_info.candidate_of(planner.model_info.embedding_and_head[1])
    lengths = max(planner.data.lengths, default=0), [len(row) for row in planner.data.rows.checks]
    least = floors(planner.plan(cluster), *lengths, head.rows * head.columns, rates)
    tasks = [
        one for one in json.loads(trace.read_text())["traceEvents"] if one["ph"] == "X" and one["cat"] != "storage"
    ]
    span = (max(task["ts"] + task["dur"] for task in tasks) - min(task["ts"] for task in tasks)) / 1e6
    busy = Counter()
    for task in tasks:
        busy[stage_of(task["name"])] += task["dur"] / 1e6 / cluster.workers
    cells = dict.fromkeys(STAGES, "") | {stage: f"{spent:.1f}" for stage, spent in busy.items()}
    cells |= {stage: f"{busy[stage]:.1f} / {floor / cluster.workers:.1f}" for stage, floor in least.items()}
    whole = f"{seconds:.1f} / {least.total() / cluster.workers:.1f}"
    return cells | {"idle": f"{span - busy.total():.1f}", "start and end": f"{seconds - span:.1f}", "all": whole}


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
    parser.add_argument("--section", help="also write the tables into this section of docs/benchmarks.md")
    args = parser.parse_args()
    rates, runs, stages = Rates.measured(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for tool, method in (run.split(":") for run in args.runs):
            out = folder / f"{tool}-{method}"
            if out.exists():
                raise SystemExit(f"{out} exists, and resuming it would not time a whole run.")
            seconds, peak = measure(command_for(tool, method, out, args), out.with_suffix(".log"))
            run = {"Tool": tool, "Method": method, "Seconds": f"{seconds:.0f}", "Peak GiB": f"{peak / 2**30:.2f}"}
            for text in args.text:
                run[f"KL {text.stem}"] = f"{rayquant.evaluate(args.model, out, text=text).scores.kl:.4f}"
            runs.append(run)
            print(run, file=sys.stderr, flush=True)
            if tool == "rayquant":
                stages.append(
                    {"Seconds / floor": method} | stage_cells(method, Path(f"{out}.json"), seconds, rates, args)
                )
    publish(f"{table(runs)}\n\n{table(stages)}\n\nFloors at {rates}." if stages else table(runs), args.section)


if __name__ == "__main__":
    main()
