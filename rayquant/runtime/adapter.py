"""Reading a PEFT LoRA adapter."""

import torch

from rayquant.formats.adapter import LEAVES, read_pairs
from rayquant.formats.checkpoint import Checkpoint
from rayquant.kernels.quantizers.quantized import LowRank
from rayquant.storage import Folder


def read_adapter(folder: Folder, device: torch.device, dtype: torch.dtype) -> dict[str, LowRank]:
    """By module."""
    found = {}
    for module, (down, up, scaling) in read_pairs(folder).items():
        pair = Checkpoint.of(dict(zip((f"{module}.{leaf}" for leaf in LEAVES), (down, up), strict=True)), None)
        first, second = (pair.read(key, device, torch.float32) for key in pair.weights)
        found[module] = LowRank(first.to(dtype), (second * scaling).to(dtype))
    return found
