"""Loading a checkpoint in transformers or GPTQModel, on a CPU."""

import json
import os
import re
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"
# On two cores GPTQModel picks one worker, and then refuses that. With two, it often hangs over an adapter for experts.
os.environ["GPTQMODEL_CPU_WORKERS"] = "8"

import torch
import transformers.modeling_utils


def prepare(architectures: set[str]) -> None:
    """Not gptqmodel, whose import starts threads that a fork would wait for in vain."""
    for name in architectures:
        getattr(transformers, name, None)


def load(library: str, folder: Path) -> torch.nn.Module:
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    return _with_gptqmodel(folder, method) if library == "GPTQModel" else _with_transformers(folder, method)


def _with_transformers(folder: Path, method: str) -> torch.nn.Module:
    """With the class that the model card names."""
    options = {}
    if method != "compressed-tensors":
        kind = transformers.AwqConfig if method == "awq" else transformers.GPTQConfig
        backend = "torch_awq" if method == "awq" else "torch"
        options = {"device_map": "cpu", "dtype": torch.float16, "quantization_config": kind(4, backend=backend)}
    named = re.search(r"from transformers import (\w+)", (folder / "README.md").read_text())
    auto_class = named[1] if named else "AutoModelForCausalLM"
    return getattr(transformers, auto_class).from_pretrained(folder, **options)


def _with_gptqmodel(folder: Path, method: str) -> torch.nn.Module:
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.adapter.adapter import Lora

    backends = {"awq": BACKEND.AWQ_TORCH, "paroquant": BACKEND.PAROQUANT_CUDA, "qqq": BACKEND.QQQ_TORCH}
    options = {"backend": backends.get(method, BACKEND.GPTQ_TORCH)}
    adapter_config = folder / "adapter" / "adapter_config.json"
    if adapter_config.exists():
        options["adapter"] = Lora(rank=json.loads(adapter_config.read_text())["r"], path=str(adapter_config.parent))
    return GPTQModel.load(str(folder), device="cpu", dtype=torch.float16, **options).model
