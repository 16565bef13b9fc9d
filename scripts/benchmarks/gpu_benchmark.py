"""Quantize one MoE layer of DeepSeek-V3's shape from random FP8 weights, and print its GPU-seconds as JSON lines.

python scripts/benchmarks/gpu_benchmark.py [--small] [--methods gptq refined] [--folder FOLDER] [NAME=VALUE ...]

GPU-seconds are the time that the layer's tasks hold an actor, with their reads and transfers.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import random_model
import torch

import rayquant
from rayquant.events import Event, Notice, TaskDone


class Size(NamedTuple):
    shape: str
    experts: int
    rows: int
    seq_len: int
    goals: dict[str, int]
    """GPU-seconds on an H100, by method."""


FULL = Size("deepseek-v3", 256, 512, 4096, {"gptq": 120, "refined": 240})
SMALL = Size("small-moe", 16, 8, 256, {})
SPARE_ROWS = 8  # for the job's own checks


def write_inputs(size: Size, folder: Path) -> tuple[Path, Path]:
    """A second layer, which is never run, makes the job pass its activations through the first."""
    model = folder / "model"
    random_model.write_model(size.shape, model, 2, size.experts, fp8=True, hollow_layers=[1])
    return model, random_model.write_rows(model, folder / "rows.jsonl", size.rows + SPARE_ROWS, size.seq_len)


def measure(model: Path, size: Size, settings: dict[str, Any]) -> dict[str, Any]:
    tasks: list[TaskDone] = []

    def listen(event: Event) -> None:
        if isinstance(event, TaskDone):
            tasks.append(event)
        elif isinstance(event, Notice):
            print(event.message, file=sys.stderr)

    with tempfile.TemporaryDirectory(dir=model.parent) as folder:
        summary = rayquant.quantize(model, Path(folder, "out"), on_event=listen, stop_after_layer=0, **settings)
    stages = seconds_by_stage(tasks)
    routed = [record.tokens for record in summary.report.records if record.expert is not None]
    return {
        "method": settings["method"],
        "GPU-seconds": round(stages.total(), 1),
        "goal on an H100": size.goals.get(settings["method"]),
        "seconds on the clock": round(summary.seconds, 1),
        "tokens": summary.tokens,
        "fewest and most tokens for an expert": [min(routed), max(routed)],
        "peak GiB": round(max(task.peak_memory_bytes for task in tasks) / 2**30, 1),
        "by stage": {name: round(seconds, 1) for name, seconds in stages.most_common()},
    }


def seconds_by_stage(tasks: Iterable[TaskDone]) -> Counter[str]:
    stages = Counter[str]()
    for task in tasks:
        if task.stage.layer == 0 and task.role != "storage":
            stages[re.sub(r" [\d-]+$", "", task.stage.name)] += task.seconds
    return stages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="further settings of the jobs")
    parser.add_argument("--small", action="store_true", help="a layer that a CPU can do")
    parser.add_argument("--methods", nargs="+", default=list(FULL.goals))
    parser.add_argument("--folder", type=Path, help="on a fast disk, for temporary files")
    args = parser.parse_intermixed_args()
    if not (args.small or torch.cuda.is_available()):
        parser.error("the full size needs a GPU; try --small")
    size, started = SMALL if args.small else FULL, time.monotonic()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        model, rows = write_inputs(size, Path(folder))
        torch.cuda.empty_cache()
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
        print(json.dumps({"device": device, "seconds to write the model": round(time.monotonic() - started, 1)}))
        settings = {"calibration": rows, "samples": size.rows, "seq_len": size.seq_len, "spill_dir": folder}
        settings |= dict(pair.split("=", 1) for pair in args.settings)
        for method in args.methods:
            print(json.dumps(measure(model, size, settings | {"method": method})), flush=True)


if __name__ == "__main__":
    main()
