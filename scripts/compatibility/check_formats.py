"""Check each format against the libraries that load it, on a CPU. It fails if one does worse than `plan` says.

    python scripts/compatibility/install_engines.py VENVS gptqmodel
    python scripts/compatibility/check_formats.py WORK VENVS [--only RE]

A loader's logits are compared with those of the checkpoint's dense export. AWQ's GPU-only layouts are compared with
what GPTQModel's own packers make of the same weights. Where inputs are rotated or rounded, or there is an adapter, the
logits are compared with `rayquant.load`'s; GPTQModel also writes such checkpoints, for `rayquant.load` to read.
Whatever an earlier run left in WORK is used again.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from format_cases import (
    BOTH_WAYS,
    CALIBRATION_ROWS,
    CASES,
    COMPRESSED,
    GPU_ONLY,
    HUB_MODELS,
    PROBE_IDS,
    FormatCase,
    calibration_file,
)
from in_engine.logits import logit_error
from trials import result_of, run_trials

import rayquant
from rayquant.formats.engines import GPTQMODEL, TRANSFORMERS
from rayquant.pipeline.local import quantize_locally
from rayquant.pipeline.planning.model_info import checkpoint_of, module_of
from rayquant.pipeline.source import Source

PACKER = "packer"
RAYQUANT = "rayquant"
# Rounding differences between kernels stay under these. A misread tensor, or a lost one, is far above them.
TOLERANCE = 0.02
INT8_TOLERANCE = 0.03
WORDS = {True: "ok", False: "BROKEN"}
WORDS_WITH_OBSTACLE = {True: "limited", False: "as said"}
TEXT = "The capital of France is Paris, and the river that flows through it is the Seine. In 1889 the city built"


def our_trials(case: FormatCase, work: Path) -> Iterator[dict]:
    """Writes the case's checkpoints, and what each should give."""
    source = case.source(work)
    folder = work / f"{case.label}.{case.formats[0]}"
    settings = {"method": "rtn"} | case.settings
    if not case.has_dense_export:
        settings["calibration"] = calibration_file(work)
    first = folder / case.formats[0]
    if not (first / "config.json").exists():
        quantize_locally(source, first, format=case.formats[0], **settings)
    wanted = folder / "wanted.pt"
    if not wanted.exists():
        torch.save(_dense_reference(case, first) if case.has_dense_export else _packed_reference(first), wanted)

    for name in case.formats:
        if not (folder / name / "config.json").exists():
            rayquant.export(first, folder / name, format=name)
        obstacles = rayquant.plan(source, format=name, **settings).engines
        for loader in _loaders(case, name):
            yield {
                "case": case.label,
                "format": name,
                "loader": loader,
                "obstacle": obstacles.get(loader),
                "folder": str(folder / name),
                "wanted": str(wanted),
                "result": str(folder / f"{name}-{loader}.json"),
            }


def peer_trial(case: FormatCase, work: Path) -> dict:
    folder = work / f"{case.label}.peer"
    return {
        "case": case.label,
        "format": case.formats[0],
        "loader": RAYQUANT,
        "obstacle": None,
        "peer": {key: value for key, value in case.settings.items() if key != "method"},
        "source": case.source(work),
        "rows": CALIBRATION_ROWS,
        "ids": PROBE_IDS.tolist(),
        "folder": str(folder),
        "wanted": f"{folder}.pt",
        "result": f"{folder}.json",
    }


def _loaders(case: FormatCase, name: str) -> list[str]:
    if name in GPU_ONLY:
        return [PACKER]
    if name.startswith(COMPRESSED):
        return [TRANSFORMERS]
    return [GPTQMODEL, TRANSFORMERS] if case.has_dense_export else [GPTQMODEL]


@torch.no_grad()
def _packed_reference(quantized: Path) -> dict:
    return {"ids": PROBE_IDS, "logits": rayquant.load(quantized, device="cpu")(PROBE_IDS).logits}


@torch.no_grad()
def _dense_reference(case: FormatCase, quantized: Path) -> dict:
    """Logits, and some of the first layer's linears for the packers."""
    dense = quantized.with_name("dense")
    if not (dense / "config.json").exists():
        rayquant.export(quantized, dense, format="dense")
    ids = PROBE_IDS
    if case.model in HUB_MODELS:
        ids = transformers.AutoTokenizer.from_pretrained(dense)(TEXT, return_tensors="pt").input_ids
    logits = transformers.AutoModelForCausalLM.from_pretrained(dense)(ids).logits

    checkpoint = checkpoint_of(Source.open(quantized, download=False))
    keys = sorted(key for key, weight in checkpoint.weights.items() if weight.encoding == "integers" and ".0." in key)
    linears = {}
    for module in map(module_of, keys[:4] + keys[-4:]):
        weight = checkpoint.read_packed(module, torch.device("cpu"))
        linears[module] = weight.dequantize(torch.float32), weight.scales.float(), weight.zeros.float()
    return {"ids": ids, "logits": logits, "linears": linears}


def judge(trial: dict) -> bool:
    """Prints the result, and returns whether it is worse than `plan` says."""
    result = result_of(trial)
    if trial["loader"] == RAYQUANT and "error" not in result:
        model = rayquant.load(trial["folder"], device="cpu")
        result["difference"] = logit_error(model, torch.load(trial["wanted"]))
    tolerance = INT8_TOLERANCE if "method=qqq" in trial["case"] else TOLERANCE
    agrees = "error" not in result and result["difference"] <= (0 if trial["loader"] == PACKER else tolerance)
    word = (WORDS_WITH_OBSTACLE if trial["obstacle"] else WORDS)[agrees]
    detail = result.get("error") or f"off by {result['difference']:.4f}"
    print(f"{word:10}{trial['case']:58}{trial['format']:24}{trial['loader']:14}{detail}")
    return word == "BROKEN"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("venvs", type=Path)
    parser.add_argument("--only", default="", metavar="RE", help="only the cases whose label it matches")
    args = parser.parse_args()
    work = args.work.absolute() / "formats"
    work.mkdir(parents=True, exist_ok=True)
    cases = [case for case in CASES if re.search(args.only, case.label)]
    if not cases:
        sys.exit(f"No case matches {args.only!r}; they are named like {CASES[0].label!r}.")

    trials = [trial for case in cases for trial in our_trials(case, work)]
    trials += [peer_trial(case, work) for case in cases if case in BOTH_WAYS]
    compressed = [trial for trial in trials if trial["format"].startswith(COMPRESSED)]
    others = [trial for trial in trials if trial not in compressed]
    run_trials(Path(sys.executable), "format_trials", compressed, work)
    run_trials(args.venvs.absolute() / "gptqmodel" / "bin" / "python", "format_trials", others, work)
    if broken := sum(map(judge, trials)):
        sys.exit(f"{broken} of {len(trials)} do worse than plan says.")


if __name__ == "__main__":
    main()
