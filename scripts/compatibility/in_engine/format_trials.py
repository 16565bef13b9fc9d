"""The libraries' side of check_formats.py. In a trial with `peer` settings, GPTQModel writes the checkpoint."""

import json
from pathlib import Path
from typing import Any

import libraries
import torch
from logits import logit_error
from safetensors import safe_open

# GPTQModel's defaults train for minutes on each linear.
BRIEF_PAROQUANT = {
    "opt_rotation_epochs": 1,
    "opt_finetune_epochs": 1,
    "opt_train_samples": 64,
    "opt_validation_samples": 16,
}

prepare = libraries.prepare


def run(trial: dict) -> dict:
    if "peer" in trial:
        write_with_gptqmodel(trial)
        return {}
    folder = Path(trial["folder"])
    wanted = torch.load(trial["wanted"])
    if trial["loader"] == "packer":
        return {"difference": packer_error(folder, trial["format"], wanted["linears"])}
    return {"difference": logit_error(libraries.load(trial["loader"], folder), wanted)}


def write_with_gptqmodel(trial: dict[str, Any]) -> None:
    from gptqmodel import GPTQModel
    from gptqmodel.adapter.adapter import Lora
    from gptqmodel.quantization import config

    folder = Path(trial["folder"])
    name = trial["format"]
    options = dict(trial["peer"])
    if rank := options.pop("adapter_rank", None):
        options["adapter"] = Lora(rank=rank, path=str(folder / "adapter"))
    kinds = {"gptq": config.GPTQConfig, "qqq": config.QQQConfig, "paroquant": config.ParoConfig}
    options |= BRIEF_PAROQUANT if name == "paroquant" else {}
    ids = torch.tensor(trial["ids"])
    if not (folder / "config.json").exists():
        model = GPTQModel.load(
            trial["source"], kinds[name](bits=4, offload_to_disk=False, **options), dtype=torch.float16
        )
        model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in trial["rows"]])
        model.save(str(folder))
    with torch.no_grad():
        torch.save({"ids": ids, "logits": libraries.load("GPTQModel", folder)(ids).logits}, trial["wanted"])


def packer_error(folder: Path, name: str, linears: dict[str, tuple[torch.Tensor, ...]]) -> float:
    """The share of tensors that differ. The config has to lead GPTQModel to the same layout."""
    from gptqmodel.nn_modules.qlinear import gemv_awq, gemv_fast_awq
    from gptqmodel.quantization import QuantizeConfig

    config = QuantizeConfig.from_pretrained(str(folder))
    kind = {
        "awq-gemv": gemv_awq.AwqGEMVLinear,
        "awq-gemv-fast": gemv_fast_awq.AwqGEMVFastLinear,
        "llm-awq": gemv_fast_awq.LLMAwqLinear,
    }[name]
    if config.format not in kind.SUPPORTS_FORMATS or config.pack_dtype not in kind.SUPPORTS_PACK_DTYPES:
        raise ValueError(f"the config is read as {config.format}, packed in {config.pack_dtype}")
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    same = []
    for module, (weight, scales, zeros) in linears.items():
        linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
        linear.weight.data = weight
        # Not constructed: that asks for the GPU kernel, which packing does not use.
        packed = kind.__new__(kind)
        torch.nn.Module.__init__(packed)
        packed.bits = 4
        packed.group_size = config.group_size
        packed.in_features = weight.shape[1]
        packed.zeros_name = "scaled_zeros" if name == "llm-awq" else "qzeros"
        packed.pack(linear, scales, zeros)
        for leaf, theirs in packed.named_buffers():
            with safe_open(folder / files[f"{module}.{leaf}"], "pt") as file:
                ours = file.get_tensor(f"{module}.{leaf}")
            same.append(ours.dtype == theirs.dtype and torch.equal(ours, theirs))
    return 1 - sum(same) / len(same)
