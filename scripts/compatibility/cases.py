"""The families and recipes that the engines are tried with."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import in_process
from release_configs import CONFIGS
from tiny_releases import save_release

import rayquant
from rayquant.formats.engines import Output
from rayquant.formats.registry import FORMATS
from rayquant.pipeline.planning.planner import Planner
from rayquant.pipeline.source import Source
from rayquant.settings import Settings, parse
from rayquant.settings.recipes import read_recipe

RANKS = 2
# The method changes codes and no layout, so all are rounded plainly.
_COMMON = {"method": "rtn", "tensor_parallel": RANKS}
_LAYOUT_KEYS = {"bits", "group_size", "format", "preset", "rules", "asymmetric"}
_PRESETS = ("experts-only", "attention-8bit", "keep-attention")
_BUILT_IN = {
    "deepseek-v3": ["DeepSeek-V3", "DeepSeek-V3.2"],
    "glm-4-moe": ["GLM-4.5"],
    "kimi-k2": ["Kimi K2", "Kimi K2.5"],
    "qwen3-moe": ["Qwen3-MoE"],
    "example": ["Llama"],
}
# By the flags that ask for them.
VARIANTS = {
    "default": {},
    **{f"--preset {name}": {"preset": name} for name in _PRESETS},
    "shared experts at 8 bits": {"rules": [{"match": "*.shared_expert*", "bits": 8}]},
    "--asymmetric": {"asymmetric": True},
    "--head-bits 8": {"head_bits": 8},
    "--extra-layers rtn": {"extra_layers": "rtn"},
    "--format gptq": {"format": "gptq"},
    "--format awq": {"format": "awq"},
    "--format compressed-tensors-fp8": {"format": "compressed-tensors-fp8", "group_size": -1},
}


@dataclass(frozen=True)
class Case:
    family: str
    recipe: str
    settings: dict

    @property
    def label(self) -> str:
        return f"{self.family}: {self.recipe}"

    @property
    def text_config(self) -> dict:
        return CONFIGS[self.family].get("text_config", CONFIGS[self.family])

    @property
    def has_experts(self) -> bool:
        return "num_experts_per_tok" in self.text_config

    @property
    def has_shared_experts(self) -> bool:
        return self.family == "Llama 4" or any("shared_expert" in key for key in self.text_config)

    @property
    def has_draft(self) -> bool:
        return bool(self.text_config.get("num_nextn_predict_layers")) or "linear_num_key_heads" in self.text_config

    def folder(self, work: Path) -> Path:
        return work / _file_name(self.family) / _file_name(self.recipe)

    def source(self, work: Path) -> Path:
        folder = work / _file_name(self.family) / "source"
        return folder if (folder / "config.json").exists() else save_release(self.family, folder)

    def planned(self, work: Path) -> Output:
        planner = Planner(parse(Settings, _COMMON | self.settings), Source.open(self.source(work), download=False))
        return planner.layout.for_engines

    def make(self, work: Path) -> None:
        """Writes `out` and its export `dense`, unless an earlier run has."""
        folder = self.folder(work)
        if not (folder / "dense" / "config.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            in_process.quantize(self.source(work), folder / "out", **_COMMON | self.settings)
            rayquant.export(folder / "out", folder / "dense", format="dense")

    def config(self, work: Path) -> dict:
        return json.loads((self.folder(work) / "out" / "config.json").read_text())


def all_cases() -> Iterator[Case]:
    for family in CONFIGS:
        for recipe, settings in VARIANTS.items():
            case = Case(family, recipe, settings)
            needs = {"experts": case.has_experts, "shared": case.has_shared_experts, "extra": case.has_draft}
            if all(is_there for word, is_there in needs.items() if word in recipe):
                yield case
        for name in (name for name, families in _BUILT_IN.items() if family in families):
            settings = {key: value for key, value in read_recipe(name).items() if key in _LAYOUT_KEYS}
            yield Case(family, f"--config {name}", settings)


def config_digest(output: Output) -> str:
    """Of what the output tells an engine. A stored result holds only while this is the same."""
    described = json.dumps(FORMATS[output.format].describe(output.declared), sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:12]


def _file_name(label: str) -> str:
    return re.sub(r"[^\w.]+", "-", label).strip("-")
