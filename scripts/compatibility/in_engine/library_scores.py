"""The log-probabilities of some rows in transformers or GPTQModel, on a CPU."""

import json
import os
import re
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"
# On two cores GPTQModel picks one worker, and then refuses that.
os.environ["GPTQMODEL_CPU_WORKERS"] = "8"

import torch
import transformers.modeling_utils


def prepare(architectures: set[str]) -> None:
    for name in architectures:
        getattr(transformers, name, None)


def run(trial: dict) -> dict:
    config = json.loads(Path(trial["checkpoint"], "config.json").read_text())
    method = config["quantization_config"]["quant_method"]
    load = with_gptqmodel if trial["engine"] == "GPTQModel" else with_transformers
    ids = torch.tensor(trial["rows"])
    with torch.no_grad():
        logits = load(trial, method)(input_ids=ids).logits[:, :-1].float()
    return {"rows": trial["rows"], "logprobs": logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].tolist()}


def with_transformers(trial: dict, method: str) -> torch.nn.Module:
    """With the class that the model card names."""
    options = {}
    if method != "compressed-tensors":
        kind = transformers.AwqConfig if method == "awq" else transformers.GPTQConfig
        backend = "torch_awq" if method == "awq" else "torch"
        options = {"device_map": "cpu", "dtype": torch.float16, "quantization_config": kind(4, backend=backend)}
    card = Path(trial["checkpoint"], "README.md").read_text()
    named = re.search(r"from transformers import (\w+)", card)
    auto_class = named[1] if named else "AutoModelForCausalLM"
    return getattr(transformers, auto_class).from_pretrained(trial["checkpoint"], **options)


def with_gptqmodel(trial: dict, method: str) -> torch.nn.Module:
    from gptqmodel import BACKEND, GPTQModel

    backend = BACKEND.AWQ_TORCH if method == "awq" else BACKEND.GPTQ_TORCH
    return GPTQModel.load(trial["checkpoint"], device="cpu", dtype=torch.float16, backend=backend).model
