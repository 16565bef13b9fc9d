"""Check each format against the libraries that load it, on a CPU. It fails if one does worse than `plan` promises.

    python scripts/check_loaders.py WORK --gptqmodel PYTHON [--transformers PYTHON] [--models tiny granite gpt2]

Each PYTHON is that of a virtualenv: one with gptqmodel and optimum, and one with compressed-tensors.
A loader's logits are compared with those of the checkpoint's dense export. AWQ's GPU-only layouts are compared with
what GPTQModel's own packers make of the same weights.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

import rayquant
from rayquant.formats.engines import GPTQMODEL, TRANSFORMERS
from rayquant.pipeline.model_facts import checkpoint_of, module_of
from rayquant.pipeline.source import Source

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny

CT, FP8 = "compressed-tensors", "compressed-tensors-fp8"
GPU_ONLY = ("awq-gemv", "awq-gemv-fast", "llm-awq")
# Rounding differences between kernels stay under this. A misread tensor, or a lost one, is far above it.
TOLERANCE = 0.02
TEXT = "The capital of France is Paris, and the river that flows through it is the Seine. In 1889 the city built"
MIXED = [{"match": "*.o_proj", "bits": 8, "group_size": 32}, {"match": "*.0.self_attn.[qkv]_proj", "keep": "float"}]
TINY = {
    "llama": {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 64},
    "mixtral": {"num_local_experts": 4},
}
HUB = {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct", "gpt2": "openai-community/gpt2"}


@dataclass(frozen=True)
class Case:
    """Quantized into the first format, and exported to the others."""

    model: str
    formats: tuple[str, ...]
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return "-".join([self.model, *(key if key == "rules" else f"{key}={v}" for key, v in self.settings.items())])


CASES = [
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


def source_of(model: str, work: Path) -> str:
    if model in HUB:
        return HUB[model]
    if not (work / model).exists():
        tiny.save_model(model, work / model, torch.float16, **TINY[model])
    return str(work / model)


def trials(case: Case, work: Path) -> Iterator[dict[str, Any]]:
    """Writes the case's checkpoints, and what each should give. Whatever an earlier run wrote is used again."""
    source, folder = source_of(case.model, work), work / f"{case.label}.{case.formats[0]}"
    settings, first = {"method": "rtn", **case.settings}, folder / case.formats[0]
    if not (first / "config.json").exists():
        rayquant.quantize(source, first, format=case.formats[0], workers=1, threads=1, **settings)
    for name in (*case.formats[1:], "dense"):
        if not (folder / name / "config.json").exists():
            rayquant.export(first, folder / name, format=name)
    if not (wanted := folder / "wanted.pt").exists():
        save_wanted(first, folder / "dense", wanted, case.model in HUB)
    for name in case.formats:
        promised = rayquant.plan(source, format=name, **settings).engines
        loaders = ["packer"] if name in GPU_ONLY else [TRANSFORMERS] if CT in name else [GPTQMODEL, TRANSFORMERS]
        for loader in loaders:
            trial = {"case": case.label, "format": name, "loader": loader, "warning": promised.get(loader)}
            yield trial | {"folder": str(folder / name), "wanted": str(wanted)}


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
        script = Path(__file__).with_name("load_in_consumer.py")
        subprocess.run([python, script, file], check=True, stdout=log, stderr=log)
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--gptqmodel", required=True, metavar="PYTHON")
    parser.add_argument("--transformers", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--models", nargs="+", choices=["tiny", *HUB], default=["tiny", *HUB])
    args = parser.parse_args()
    cases = [case for case in CASES if (case.model if case.model in HUB else "tiny") in args.models]
    # GPTQModel patches transformers as it loads a model, so the two get a process each.
    groups: dict[tuple[str, bool], list[dict[str, Any]]] = {}
    for trial in (trial for case in cases for trial in trials(case, args.work)):
        python = args.transformers if CT in trial["format"] else args.gptqmodel
        groups.setdefault((python, trial["loader"] == TRANSFORMERS), []).append(trial)
    results = [result for (python, _), own in groups.items() for result in run(python, own, args.work)]
    broken = 0
    for result in sorted(results, key=lambda result: (result["case"], result["format"])):
        agrees = result.get("error", 1) <= (0 if result["loader"] == "packer" else TOLERANCE)
        verdict = "ok" if agrees else "as warned" if result["warning"] else "BROKEN"
        found = result.get("failure") or f"off by {result['error']:.4f}"
        surprise = ", despite a warning" if agrees and result["warning"] else ""
        print(f"{verdict:10}{result['case']:50}{result['format']:24}{result['loader']:14}{found}{surprise}")
        broken += verdict == "BROKEN"
    sys.exit(f"{broken} of {len(results)} do worse than promised." if broken else 0)


if __name__ == "__main__":
    main()
