"""compressed-tensors, `pack-quantized`: codes packed along the columns, zero points along the rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.kernels import packing
from rayquant.kernels.quantized import Quantized
from rayquant.kernels.scheme import Scheme

CODES = "weight_packed"
TENSORS = (CODES, "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")


def scale_dtype(model_dtype: str) -> str:
    return model_dtype


def obstacle(bits: int, rows: int, columns: int) -> str | None:
    return None


def encode(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    tensors = {
        CODES: packing.pack(weight.codes, scheme.bits),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor(weight.codes.shape),
    }
    if not scheme.symmetric:
        tensors["weight_zero_point"] = packing.pack(weight.zeros.T, scheme.bits).T
    return tensors


def decode(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> Quantized:
    rows, columns = tensors["weight_shape"].tolist()
    words, scales = tensors[CODES], tensors["weight_scale"]
    declared = {group["weights"]["num_bits"] for group in config["config_groups"].values() if group.get("weights")}
    fitting = [bits for bits in declared if words.shape[1] == -(-columns * bits // 32)]
    if words.dtype != torch.int32 or len(fitting) != 1:
        raise RayquantError(f"its {CODES} does not hold integers of the width that the config declares.")
    bits = fitting[0]
    if "weight_zero_point" in tensors:
        zeros = packing.unpack(tensors["weight_zero_point"].T, bits, rows).T
    else:
        zeros = torch.full_like(scales, 1 << (bits - 1), dtype=torch.uint8)
    return Quantized(packing.unpack(words, bits, columns), scales, zeros, tensors.get("weight_g_idx"))


def describe(scheme: Scheme, float_modules: Sequence[str]) -> dict[str, Any]:
    # The engines pin older releases of the library, which refuse keys that they do not know: none here is optional.
    weights: dict[str, Any] = {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.symmetric}
    if scheme.group_size == -1:
        weights["strategy"] = "channel"
    else:
        weights |= {"strategy": "group", "group_size": scheme.group_size}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": list(float_modules),
        "config_groups": {"group_0": {"targets": ["Linear"], "format": "pack-quantized", "weights": weights}},
    }
