"""How time and memory grow with ten times the layers, experts or tokens, on a random MoE. Prints a Markdown table.

python scripts/benchmarks/scaling.py FOLDER
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import random_model
from tables import table

CASES = [(1, 16, 16), (10, 16, 16), (1, 160, 16), (1, 16, 160)]
"""Layers, experts, and rows."""
HELD_OUT_ROWS = 4


def measured(folder: Path, shape: str, seq_len: int, layers: int, experts: int, rows: int) -> dict[str, str]:
    model = folder / f"{shape}-{layers}-{experts}"
    if not model.exists():
        random_model.write_model(shape, model, layers, experts)
    data = random_model.write_rows(model, folder / "rows.jsonl", rows + HELD_OUT_ROWS, seq_len)
    with tempfile.TemporaryDirectory(dir=folder) as out:
        command = [sys.executable, Path(__file__).with_name("measure_job.py"), model, out, "--calibration", data]
        found = json.loads(subprocess.run([*command, f"samples={rows}"], check=True, stdout=subprocess.PIPE).stdout)
    peaks = found["peak GiB"]
    cells = {
        "Layers": layers,
        "Experts": experts,
        "Tokens": f"{found['tokens']:,}",
        "Seconds in layers": found["seconds in layers"],
        "GiB beside the store": peaks.get("without_store", 0),
        "Store": peaks.get("store", 0),
        "Spill": peaks.get("spill", 0),
        "Actor": peaks.get("actor", 0),
        "Planned": found["planned GiB"]["actor"],
    }
    return {column: str(cell) for column, cell in cells.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=random_model.SHAPES, default="small-moe")
    parser.add_argument("--seq-len", type=int, default=512)
    args = parser.parse_args()
    print(table([measured(args.folder, args.shape, args.seq_len, *case) for case in CASES]))


if __name__ == "__main__":
    main()
