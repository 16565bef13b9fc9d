"""Show that the harness finds faults: it must reject the outputs of release 0.1.0 that an engine is known to misread.

    python scripts/compatibility/check_harness.py WORK VENVS

The release's own code, from git, writes them. check_engines.py then tries them as it tries today's.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from cases import COMMON_SETTINGS, Case, all_cases
from checks import CHECKS, run_checks

import rayquant

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "a04b8c9"
# That release runs a job without Ray only through a helper of its tests.
_QUANTIZE = """
import json, sys, in_process
for source, out, settings in json.loads(sys.argv[1]):
    in_process.quantize(source, out, **settings)
"""


class Fault(NamedTuple):
    case: str
    check: str
    finding: str
    """A regular expression for the outcome and its detail."""


FAULTS = [
    Fault("Qwen3-Next: default", "sglang-load", r"wrong .*in_proj_(qkvz|ba)"),
    Fault("Llama 4: default", "sglang-load", r"wrong .*qkv_proj"),
    Fault("Llama 4: --asymmetric", "vllm-load", r"wrong .*qkv_proj"),
    Fault("DeepSeek-V3.2: default", "vllm-load", r"fails .*indexer"),
    Fault("DeepSeek-V3.2: default", "sglang-load", r"wrong .*indexer"),
    Fault("GLM-5: default", "sglang-load", r"wrong .*indexer|fails "),
    Fault("Kimi K2.5: --preset keep-attention", "sglang-load", r"wrong .*self_attn"),
    Fault("GLM-4.5: --preset experts-only", "sglang-load", r"wrong on rank \d, model\.layers\.1\.mlp\.experts"),
    Fault("GLM-4.5: --config glm-4-moe", "sglang-load-ep", r"fails .*no attribute 'weight'"),
    Fault("GLM-4.5: default", "sglang-load", r"wrong .*the draft"),
    Fault("DeepSeek-V3: --config deepseek-v3", "sglang-load", r"(wrong|fails) .*the draft"),
    Fault("gpt-oss: default", "vllm-load", r"wrong .*experts"),
]


def make_with_release(cases: list[Case], work: Path) -> None:
    """Writes each case's `out`, and `dense` with today's `export`."""
    missing = [case for case in cases if not (case.folder(work) / "dense" / "config.json").exists()]
    jobs = [
        (str(case.source(work)), str(case.folder(work) / "out"), COMMON_SETTINGS | case.settings) for case in missing
    ]
    with tempfile.TemporaryDirectory() as tree:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
        environment = os.environ | {"PYTHONPATH": f"{tree}:{tree}/tests"}
        subprocess.run([sys.executable, "-c", _QUANTIZE, json.dumps(jobs)], cwd=tree, env=environment, check=True)
    for case in missing:
        rayquant.export(case.folder(work) / "out", case.folder(work) / "dense", format="dense")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("venvs", type=Path)
    args = parser.parse_args()
    work = args.work.absolute() / RELEASE
    labels = {fault.case for fault in FAULTS}
    cases = {case.label: case for case in all_cases() if case.label in labels}

    make_with_release(list(cases.values()), work)
    run_checks([(CHECKS[fault.check], cases[fault.case]) for fault in FAULTS], work, args.venvs.absolute())
    missed = 0
    for fault in FAULTS:
        finding = " ".join(CHECKS[fault.check].method.finding(cases[fault.case], work))
        is_found = re.match(fault.finding, finding)
        missed += not is_found
        print(f"{'found' if is_found else 'MISSED':8}{fault.case:40}{fault.check:16}{finding}")
    if missed:
        sys.exit(f"The harness misses {missed} of {len(FAULTS)} known faults.")


if __name__ == "__main__":
    main()
