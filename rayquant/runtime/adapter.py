"""Reading a PEFT LoRA adapter."""

import re

import torch

from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import Checkpoint
from rayquant.formats.tensor_files import read_header, read_json
from rayquant.runtime.linear import LowRank
from rayquant.storage import Folder

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_[AB]\.weight")


def read_adapter(folder: Folder, device: torch.device, dtype: torch.dtype) -> dict[str, LowRank]:
    """By module. Anything but plain pairs of matrices is refused."""
    config, tensors = read_json(folder, CONFIG_FILE), Checkpoint.of(read_header(folder, WEIGHTS_FILE), None)
    if config.get("peft_type") != "LORA" or config.get("use_dora"):
        raise RayquantError(f"{folder} is not a plain LoRA adapter.")
    found = {}
    for key in tensors.weights:
        match = _KEY.fullmatch(key)
        pair = [re.sub(r"[AB]\.weight$", f"{letter}.weight", key) for letter in "AB"]
        if not match or not all(name in tensors.weights for name in pair):
            raise RayquantError(f"{folder / WEIGHTS_FILE} holds {key}, which is not one of a pair of LoRA matrices.")
        if key == pair[0]:
            down, up = (tensors.read(name, device, torch.float32) for name in pair)
            own = (
                alpha
                for name, alpha in (config.get("alpha_pattern") or {}).items()
                if re.fullmatch(rf"(.*\.)?({name})", match["module"])
            )
            scaling = next(own, config.get("lora_alpha", 8)) / len(down) ** (0.5 if config.get("use_rslora") else 1)
            found[match["module"]] = LowRank(down.to(dtype), (up * scaling).to(dtype))
    return found
