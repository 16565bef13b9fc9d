"""The other side of check_loaders.py, for a Python that has the loaders and need not have rayquant.

It adds an `error`, or a `failure`, to each trial in the JSON file that it is given. In a trial with `peer`
settings, GPTQModel writes the checkpoint, and the logits that it should give.
"""

import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

os.environ["TORCHDYNAMO_DISABLE"] = "1"
# On two cores it picks one worker, and then refuses that. With two, it often hangs over an adapter for experts.
os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "8")

import torch
from safetensors import safe_open

# Its defaults train for minutes on each linear.
BRIEF_PAROQUANT = {
    "opt_rotation_epochs": 1,
    "opt_finetune_epochs": 1,
    "opt_train_samples": 64,
    "opt_validation_samples": 16,
}


def with_transformers(folder: Path, name: str) -> Any:
    import transformers

    options = {}
    if "compressed-tensors" not in name:
        kind = transformers.AwqConfig if name == "awq" else transformers.GPTQConfig
        backend = "torch_awq" if name == "awq" else "torch"
        options = {"device_map": "cpu", "dtype": torch.float16, "quantization_config": kind(4, backend=backend)}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def with_gptqmodel(folder: Path, name: str) -> Any:
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.adapter.adapter import Lora

    backends = {"awq": BACKEND.AWQ_TORCH, "paroquant": BACKEND.PAROQUANT_CUDA, "qqq": BACKEND.QQQ_TORCH}
    options = {"backend": backends.get(name, BACKEND.GPTQ_TORCH)}
    if (config := folder / "adapter" / "adapter_config.json").exists():
        options["adapter"] = Lora(rank=json.loads(config.read_text())["r"], path=str(config.parent))
    return GPTQModel.load(str(folder), device="cpu", dtype=torch.float16, **options).model


def write_with_gptqmodel(trial: dict[str, Any]) -> None:
    from gptqmodel import GPTQModel
    from gptqmodel.adapter.adapter import Lora
    from gptqmodel.quantization import config

    folder, name, options = Path(trial["folder"]), trial["format"], dict(trial["peer"])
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
        torch.save({"ids": ids, "logits": with_gptqmodel(folder, name)(ids).logits}, trial["wanted"])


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
    files, same = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"], []
    for module, (weight, scales, zeros) in linears.items():
        linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
        linear.weight.data = weight
        # Not constructed: that asks for the GPU kernel, which packing does not use.
        packed = kind.__new__(kind)
        torch.nn.Module.__init__(packed)
        packed.bits, packed.group_size, packed.in_features = 4, config.group_size, weight.shape[1]
        packed.zeros_name = "scaled_zeros" if name == "llm-awq" else "qzeros"
        packed.pack(linear, scales, zeros)
        for leaf, theirs in packed.named_buffers():
            with safe_open(folder / files[f"{module}.{leaf}"], "pt") as file:
                ours = file.get_tensor(f"{module}.{leaf}")
            same.append(ours.dtype == theirs.dtype and torch.equal(ours, theirs))
    return 1 - sum(same) / len(same)


@torch.no_grad()
def logit_error(model: Any, wanted: dict[str, Any]) -> float:
    # Centred, since an offset that all of a token's logits share changes nothing, and would hide what does.
    found, logits = (
        values.float() - values.float().mean(-1, keepdim=True)
        for values in (model(wanted["ids"]).logits, wanted["logits"])
    )
    return float((found - logits).norm() / logits.norm())


@torch.no_grad()
def error_of(trial: dict[str, Any]) -> float:
    folder, wanted = Path(trial["folder"]), torch.load(trial["wanted"])
    if trial["loader"] == "packer":
        return packer_error(folder, trial["format"], wanted["linears"])
    load = with_transformers if trial["loader"] == "transformers" else with_gptqmodel
    return logit_error(load(folder, trial["format"]), wanted)


@contextmanager
def noting_failure(trial: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    # What a loader raises is the result.
    except Exception as error:
        traceback.print_exc()
        trial["failure"] = f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"


def main() -> None:
    file = Path(sys.argv[1])
    trials = json.loads(file.read_text())
    for trial in trials:
        with noting_failure(trial):
            if "peer" in trial:
                write_with_gptqmodel(trial)
            else:
                trial["error"] = error_of(trial)
    file.write_text(json.dumps(trials))


if __name__ == "__main__":
    main()
