"""Writing NVFP4 as NVIDIA's ModelOpt does: compressed-tensors' bytes, under other names and with reciprocal scales."""

from typing import Any

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.codecs.base import Config
from rayquant.formats.codecs.compressed_grids import GRIDS, PACKED_CODES
from rayquant.formats.declaration import Declaration, with_fused_names
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme

INPUT_SCALE = "input_scale"
KV_SCALES = {"k_scale": "k_proj.k_scale", "v_scale": "v_proj.v_scale"}
"""Within an attention module: compressed-tensors' names, and these."""
_GROUP_SIZE = 16


def scale_dtype(model_dtype: str) -> str:
    return model_dtype


def obstacle(scheme: Scheme, rows: int, columns: int) -> str | None:
    if scheme.grid != "nvfp4":
        return f"it is {scheme}, and the engines agree only on that layout's NVFP4 and unquantized linears"
    return None


def encode(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    assert weight.global_scales is not None
    tensors = GRIDS["nvfp4"].encode(weight, scheme)
    return {
        "weight": tensors[PACKED_CODES],
        "weight_scale": tensors["weight_scale"],
        "weight_scale_2": as_multiplier(weight.global_scales[0]),
    }


def as_multiplier(divisor: Tensor) -> Tensor:
    return 1 / divisor.to(torch.float32).reshape(())


def describe(declared: Declaration) -> dict[str, Any]:
    if len(declared.schemes) > 1:
        raise RayquantError("The modelopt format cannot hold NVFP4 beside NVFP4A16.")
    # vLLM takes an entry for a part of a name too, so a layer's number must be followed by its dot.
    trees = [tree if tree.endswith(".experts") else f"{tree}.*" for tree in declared.float_trees]
    config: dict[str, Any] = {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4" if declared.schemes[0].activations else "W4A16_NVFP4",
        "group_size": _GROUP_SIZE,
        "ignore": [*with_fused_names(declared.floats), *trees],
    }
    if declared.kv_cache:
        config["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "dynamic": False}
    return config


def config_file_content(config: Config) -> dict[str, Any]:
    """The same as hf_quant_config.json has it, which is all that TensorRT-LLM and older engines read."""
    quantization = {
        "quant_algo": config["quant_algo"],
        "kv_cache_quant_algo": "FP8" if "kv_cache_scheme" in config else None,
        "group_size": config["group_size"],
        "exclude_modules": config["ignore"],
    }
    return {"producer": {"name": "rayquant"}, "quantization": quantization}
