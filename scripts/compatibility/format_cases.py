"""The small models and the settings that check_formats.py tries each format with."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from release_configs import CONFIGS, VOCABULARY
from tiny_releases import save_tokenizer

COMPRESSED = "compressed-tensors"
FP8 = "compressed-tensors-fp8"
GPU_ONLY = ("awq-gemv", "awq-gemv-fast", "llm-awq")
HUB_MODELS = {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct", "gpt2": "openai-community/gpt2"}
CALIBRATION_ROWS = torch.randint(3, VOCABULARY, (8, 128), generator=torch.Generator().manual_seed(0)).tolist()
PROBE_IDS = torch.randint(3, VOCABULARY, (4, 48), generator=torch.Generator().manual_seed(1))
_MIXED = [{"match": "*.o_proj", "bits": 8, "group_size": 32}, {"match": "*.0.self_attn.[qkv]_proj", "keep": "float"}]


@dataclass(frozen=True)
class FormatCase:
    """Quantized into the first format, and exported to the others."""

    model: str
    formats: tuple[str, ...]
    settings: dict = field(default_factory=dict)

    @property
    def has_dense_export(self) -> bool:
        """Otherwise it rotates or rounds its inputs, or has an adapter."""
        return "method" not in self.settings

    @property
    def label(self) -> str:
        words = (key if key == "rules" else f"{key}={value}" for key, value in self.settings.items())
        return "-".join([self.model, *words])

    def source(self, work: Path) -> str:
        if self.model in HUB_MODELS:
            return HUB_MODELS[self.model]
        folder = work / self.model
        if not (folder / "config.json").exists():
            _save_model(self.model, folder)
        return str(folder)


BOTH_WAYS = [
    FormatCase(model, (name,), {"method": name, **settings})
    for name, settings in (
        ("paroquant", {"group_size": 128}),
        ("gptq", {"group_size": 128, "adapter_rank": 8}),
        ("qqq", {"group_size": 128}),
        ("qqq", {"group_size": -1}),
    )
    for model in ("Llama", "Qwen3-MoE")
]
"""GPTQModel writes these too, for `rayquant.load` to read."""
CASES = [
    *BOTH_WAYS,
    FormatCase("Llama", (COMPRESSED,), {"method": "qqq"}),
    FormatCase("Qwen3-MoE", (COMPRESSED,), {"method": "qqq"}),
    FormatCase("Llama", (COMPRESSED, "gptq", "gptq-v2", "awq", *GPU_ONLY)),
    FormatCase("Llama", (COMPRESSED, "gptq", "awq", *GPU_ONLY), {"asymmetric": True, "group_size": 64}),
    FormatCase("Llama", (COMPRESSED, "gptq"), {"bits": 3, "asymmetric": True}),
    FormatCase("Llama", (COMPRESSED, "gptq"), {"bits": 2, "group_size": 32}),
    FormatCase("Llama", (COMPRESSED, "gptq"), {"rules": _MIXED}),
    FormatCase("Llama", (COMPRESSED, "gptq", "awq"), {"rules": _MIXED[1:], "group_size": 64}),
    FormatCase("Llama", (COMPRESSED, "gptq", "awq"), {"head_bits": 4}),
    FormatCase("Llama", (COMPRESSED,), {"embedding_bits": 8}),
    FormatCase("Llama", (FP8,)),
    FormatCase("Qwen3-MoE", (COMPRESSED, "gptq", "gptq-v2", "awq")),
    FormatCase("Qwen3-MoE", (COMPRESSED, "gptq"), {"rules": _MIXED, "tensor_parallel": 4, "group_size": 64}),
    FormatCase("Qwen3-MoE", (FP8,)),
    FormatCase("Mixtral", (COMPRESSED, "gptq", "awq")),
    FormatCase("granite", (COMPRESSED,)),
    FormatCase("granite", ("gptq", "awq", "llm-awq")),
    FormatCase("gpt2", (COMPRESSED,)),
    FormatCase("gpt2", ("gptq", "awq", "awq-gemv")),
]


def calibration_file(work: Path) -> Path:
    path = work / "rows.jsonl"
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in CALIBRATION_ROWS))
    return path


def _save_model(family: str, folder: Path) -> None:
    """In float16, which GPTQModel's formats store their scales in."""
    torch.manual_seed(0)
    few_experts = {"num_experts": 4} if family == "Qwen3-MoE" else {}
    config = transformers.AutoConfig.for_model(**CONFIGS[family] | few_experts)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)
    save_tokenizer(folder)
