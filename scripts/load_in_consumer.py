"""The other side of check_loaders.py, for a Python that has the loaders and need not have rayquant.

It adds an `error`, or a `failure`, to each trial in the JSON file that it is given.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

os.environ["TORCHDYNAMO_DISABLE"] = "1"
os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # on two cores it picks one worker, and then refuses that

import torch
from safetensors import safe_open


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

    backend = BACKEND.AWQ_TORCH if name == "awq" else BACKEND.GPTQ_TORCH
    return GPTQModel.load(str(folder), device="cpu", dtype=torch.float16, backend=backend).model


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


def error_of(trial: dict[str, Any]) -> float:
    folder, wanted = Path(trial["folder"]), torch.load(trial["wanted"])
    if trial["loader"] == "packer":
        return packer_error(folder, trial["format"], wanted["linears"])
    load = with_transformers if trial["loader"] == "transformers" else with_gptqmodel
    # Centred, since an offset that all of a token's logits share changes nothing, and would hide what does.
    found, logits = (
        values.float() - values.float().mean(-1, keepdim=True)
        for values in (load(folder, trial["format"])(wanted["ids"]).logits, wanted["logits"])
    )
    return float((found - logits).norm() / logits.norm())


def main() -> None:
    file = Path(sys.argv[1])
    trials = json.loads(file.read_text())
    for trial in trials:
        try:
            with torch.no_grad():
                trial["error"] = error_of(trial)
        # What a loader raises is the result.
        except Exception as error:
            trial["failure"] = f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"
    file.write_text(json.dumps(trials))


if __name__ == "__main__":
    main()
