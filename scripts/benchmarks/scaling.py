"""How time and memory grow with ten times the layers, experts or tokens, on a random MoE. Prints a Markdown table.

python scripts/benchmarks/scaling.py FOLDER
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import random_model

CASES = [(1, 16, 16), (10, 16, 16), (1, 160, 16), (1, 16, 160)]
"""Layers, experts, and rows."""
ROW_TOKENS = 512


def main(folder: Path) -> None:
    columns = (
        "Layers",
        "Experts",
        "Tokens",
        "Seconds in layers",
        "GiB beside the store",
        "Store",
        "Spill",
        "Actor",
        "Planned",
    )
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for layers, experts, rows in CASES:
        model, out = folder / f"model-{layers}-{experts}", folder / "out"
        if not model.exists():
            random_model.write_model("small-moe", model, layers, experts)
        data = random_model.write_rows(model, folder / "rows.jsonl", rows + 4, ROW_TOKENS)
        shutil.rmtree(out, ignore_errors=True)
        command = [sys.executable, Path(__file__).with_name("measure_job.py"), model, out, "--calibration", data]
        found = json.loads(subprocess.run([*command, f"samples={rows}"], check=True, stdout=subprocess.PIPE).stdout)
        peaks = [found["peak GiB"].get(name, 0) for name in ("without_store", "store", "spill", "actor")]
        cells = (
            layers,
            experts,
            f"{found['tokens']:,}",
            found["seconds in layers"],
            *peaks,
            found["planned GiB"]["actor"],
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    main(**vars(parser.parse_args()))
