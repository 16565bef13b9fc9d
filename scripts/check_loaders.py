"""Check each format against the libraries that load it, on a CPU. It fails if one does worse than `plan` promises.

    python scripts/check_loaders.py WORK --gptqmodel PYTHON [--transformers PYTHON] [--models NAME ...] [--only RE]

Each PYTHON is that of a virtualenv: one with gptqmodel and optimum, and one with compressed-tensors.
A loader's logits are compared with those of the checkpoint's dense export. AWQ's GPU-only layouts are compared with
what GPTQModel's own packers make of the same weights. Where inputs are rotated or rounded, or there is an adapter, the
logits are compared with `rayquant.load`'s; GPTQModel also writes such checkpoints, for `rayquant.load` to read.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from load_in_consumer import logit_error, noting_failure

import rayquant
from rayquant.formats.engines import GPTQMODEL, TRANSFORMERS
from rayquant.pipeline.planning.model_info import checkpoint_of, module_of
from rayquant.pipeline.source import Source

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import in_process
import tiny

CT, FP8 = "compressed-tensors", "compressed-tensors-fp8"
RAYQUANT = "rayquant"
GPU_ONLY = ("awq-gemv", "awq-gemv-fast", "llm-awq")
# Rounding differences between kernels stay under this. A misread tensor, or a lost one, is far above it.
TOLERANCE, INT8_TOLERANCE = 0.02, 0.03
TEXT = "The capital of France is Paris, and the river that flows through it is the Seine. In 1889 the city built"
MIXED = [{"match": "*.o_proj", "bits": 8, "group_size": 32}, {"match": "*.0.self_attn.[qkv]_proj", "keep": "float"}]
TINY = {
    "llama": {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 64},
    "mixtral": {"num_local_experts": 4},
}
# QQQ takes a linear of 128 columns as one without groups.
WIDE = {"hidden_size": 256, "moe_intermediate_size": 256}
# Behind outliers, routers and int8 activations turn float16's last bit into 3 to 20% of the logits.
CALM = ("llama_calm", "qwen3_moe_calm")
HUB = {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct", "gpt2": "openai-community/gpt2"}


@dataclass(frozen=True)
class Case:
    """Quantized into the first format, and exported to the others."""

    model: str
    formats: tuple[str, ...]
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_weight_only(self) -> bool:
        return self.settings.get("method", "rtn") == "rtn" and "adapter_rank" not in self.settings

    @property
    def label(self) -> str:
        return "-".join([self.model, *(key if key == "rules" else f"{key}={v}" for key, v in self.settings.items())])


BOTH_WAYS = [
    Case(model, (name,), {"method": name, **settings})
    for name, settings in (
        ("paroquant", {"group_size": 128}),
        ("gptq", {"group_size": 128, "adapter_rank": 8}),
        ("qqq", {"group_size": 128}),
        ("qqq", {"group_size": -1}),
    )
    for model in CALM
]
CASES = [
    *BOTH_WAYS,
    *(Case(model, (CT,), {"method": "qqq"}) for model in CALM),
    Case("llama", (CT, "gptq", "gptq-v2", "awq", *GPU_ONLY)),
    Case("llama", (CT, "gptq", "awq", *GPU_ONLY), {"asymmetric": True, "group_size": 64}),
    Case("llama", (CT, "gptq"), {"bits": 3, "asymmetric": True}),
    Case("llama", (CT, "gptq"), {"bits": 2, "group_size": 32}),
    Case("llama", (CT, "gptq"), {"rules": MIXED}),
    Case("llama", (CT, "gptq", "awq"), {"rules": MIXED[1:], "group_size": 64}),
    Case("llama", (CT, "gptq", "awq"), {"head_bits": 4}),
    Case("llama", (CT,), {"embedding_bits": 8}),
    Case("llama", (FP8,)),
    Case("qwen3_moe", (CT, "gptq", "gptq-v2", "awq")),
    Case("qwen3_moe", (CT, "gptq"), {"rules": MIXED, "tensor_parallel": 4, "group_size": 64}),
    Case("qwen3_moe", (FP8,)),
    Case("mixtral", (CT, "gptq", "awq")),
    Case("granite", (CT,)),
    Case("granite", ("gptq", "awq", "llm-awq")),
    Case("gpt2", (CT,)),
    Case("gpt2", ("gptq", "awq", "awq-gemv")),
]


def remove_outliers(tensors: dict[str, torch.Tensor]) -> None:
    tensors |= {key: tensor.clamp(max=1.5) for key, tensor in tensors.items() if "norm" in key}


def source_of(model: str, work: Path) -> str:
    if model in HUB:
        return HUB[model]
    if not (work / model).exists():
        family = model.removesuffix("_calm")
        tiny.save_model(family, work / model, torch.float16, **TINY[family] | (WIDE if model in CALM else {}))
        if model in CALM:
            tiny.edit_tensors(work / model, remove_outliers)
    return str(work / model)


def trials(case: Case, work: Path) -> Iterator[dict[str, Any]]:
    """Writes the case's checkpoints, and what each should give. Whatever an earlier run wrote is used again."""
    source, folder = source_of(case.model, work), work / f"{case.label}.{case.formats[0]}"
    settings, first = {"method": "rtn", **case.settings}, folder / case.formats[0]
    if not case.is_weight_only:
        settings["calibration"] = tiny.save_rows(work / "rows.jsonl", calibration_rows())
    if not (first / "config.json").exists():
        in_process.quantize(source, first, format=case.formats[0], **settings)
    for name in (*case.formats[1:], "dense") if case.is_weight_only else ():
        if not (folder / name / "config.json").exists():
            rayquant.export(first, folder / name, format=name)
    if not (wanted := folder / "wanted.pt").exists():
        if case.is_weight_only:
            save_wanted(first, folder / "dense", wanted, case.model in HUB)
        else:
            with torch.no_grad():
                torch.save({"ids": (ids := tiny.probe_ids()), "logits": load_packed(first)(ids).logits}, wanted)
    for name in case.formats:
        promised = rayquant.plan(source, format=name, **settings).engines
        loaders = ["packer"] if name in GPU_ONLY else [TRANSFORMERS] if CT in name else [GPTQMODEL, TRANSFORMERS]
        for loader in loaders if case.is_weight_only else loaders[:1]:
            trial = {"case": case.label, "format": name, "loader": loader, "warning": promised.get(loader)}
            yield trial | {"folder": str(folder / name), "wanted": str(wanted)}


def peer_trial(case: Case, work: Path) -> dict[str, Any]:
    folder, peer = work / f"{case.label}.peer", {key: v for key, v in case.settings.items() if key != "method"}
    trial = {"case": case.label, "format": case.formats[0], "loader": RAYQUANT, "warning": None, "peer": peer}
    data = {"source": source_of(case.model, work), "rows": calibration_rows(), "ids": tiny.probe_ids().tolist()}
    return trial | data | {"folder": str(folder), "wanted": f"{folder}.pt"}


def calibration_rows() -> list[list[int]]:
    return tiny.random_rows()[:8]


def load_packed(folder: Path | str) -> Any:
    return rayquant.load(folder, device="cpu")


def save_wanted(quantized: Path, dense: Path, path: Path, has_text: bool) -> None:
    """Logits, and the first layer's linears for the packers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(dense)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids if has_text else tiny.probe_ids()
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(dense)(ids).logits
    checkpoint, linears = checkpoint_of(Source.open(quantized, download=False)), {}
    keys = sorted(key for key, weight in checkpoint.weights.items() if weight.encoding == "integers" and ".0." in key)
    for module in map(module_of, keys[:4] + keys[-4:]):
        weight = checkpoint.read_packed(module, torch.device("cpu"))
        linears[module] = weight.dequantize(torch.float32), weight.scales.float(), weight.zeros.float()
    torch.save({"ids": ids, "logits": logits, "linears": linears}, path)


def run(python: str, own: list[dict[str, Any]], work: Path) -> list[dict[str, Any]]:
    (file := work / "trials.json").write_text(json.dumps(own))
    with (work / "loaders.log").open("a") as log:
        script = Path(__file__).absolute().with_name("load_in_consumer.py")
        # GPTQModel writes logs where it runs.
        subprocess.run(
            [Path(shutil.which(python) or python).absolute(), script, file],
            cwd=work,
            check=True,
            stdout=log,
            stderr=log,
        )
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--gptqmodel", required=True, metavar="PYTHON")
    parser.add_argument("--transformers", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--models", nargs="+", choices=["tiny", *HUB], default=["tiny", *HUB])
    parser.add_argument("--only", default="", metavar="RE", help="only the cases whose label it matches")
    args = parser.parse_args()
    work = args.work.absolute()
    cases = [case for case in CASES if (case.model if case.model in HUB else "tiny") in args.models]
    cases = [case for case in cases if re.search(args.only, case.label)]
    ours = [trial for case in cases for trial in trials(case, work)]
    # GPTQModel patches transformers as it loads a model, so the two get a process each.
    groups: dict[tuple[str, bool], list[dict[str, Any]]] = {}
    for trial in (*ours, *(peer_trial(case, work) for case in cases if case in BOTH_WAYS)):
        python = args.transformers if CT in trial["format"] else args.gptqmodel
        groups.setdefault((python, trial["loader"] == TRANSFORMERS), []).append(trial)
    results = [result for (python, _), own in groups.items() for result in run(python, own, work)]
    for result in (result for result in results if result["loader"] == RAYQUANT and "failure" not in result):
        with noting_failure(result):
            result["error"] = logit_error(load_packed(result["folder"]), torch.load(result["wanted"]))
    broken = 0
    for result in sorted(results, key=lambda result: (result["case"], result["format"])):
        tolerance = INT8_TOLERANCE if "method=qqq" in result["case"] else TOLERANCE
        agrees = result.get("error", 1) <= (0 if result["loader"] == "packer" else tolerance)
        verdict = "ok" if agrees else "as warned" if result["warning"] else "BROKEN"
        found = result.get("failure") or f"off by {result['error']:.4f}"
        surprise = ", despite a warning" if agrees and result["warning"] else ""
        print(f"{verdict:10}{result['case']:58}{result['format']:24}{result['loader']:14}{found}{surprise}")
        broken += verdict == "BROKEN"
    sys.exit(f"{broken} of {len(results)} do worse than promised." if broken else 0)


if __name__ == "__main__":
    main()
