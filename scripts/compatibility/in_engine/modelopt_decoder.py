"""The weights that NVIDIA's ModelOpt decodes from a checkpoint in its layout."""

from pathlib import Path

import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file


def prepare(architectures: set[str]) -> None:
    pass


def run(trial: dict) -> dict:
    """For each linear, whether they are the dense export's."""
    stored = _tensors(trial["checkpoint"])
    dense = _tensors(trial["dense"])
    result = {}
    for module in (key.removesuffix(".weight_scale_2") for key in stored if key.endswith(".weight_scale_2")):
        wanted = dense[f"{module}.weight"]
        decoded = NVFP4QTensor(wanted.shape, wanted.dtype, stored[f"{module}.weight"]).dequantize(
            scale=stored[f"{module}.weight_scale"],
            double_scale=stored[f"{module}.weight_scale_2"],
            block_sizes={-1: 16},
        )
        result[module] = torch.equal(decoded, wanted)
    return result


def _tensors(folder: str) -> dict[str, torch.Tensor]:
    return {key: tensor for file in Path(folder).glob("*.safetensors") for key, tensor in load_file(file).items()}
