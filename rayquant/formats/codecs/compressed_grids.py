"""How compressed-tensors stores and declares each grid.

The engines pin older releases of that library, which refuse keys that they do not know, so no key here is optional.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayquant.kernels import packing
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.registry import quantizer_of
from rayquant.kernels.quantizers.scheme import Activations, Scheme

PACKED_CODES = "weight_packed"
WEIGHT_GLOBAL_SCALE = "weight_global_scale"
INPUT_GLOBAL_SCALE = "input_global_scale"
PACKED_FORMAT = "pack-quantized"
FLOAT_FORMAT = "float-quantized"

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_FP4 = {"num_bits": 4, "type": "float", "symmetric": True}
_NVFP4 = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_MXFP4 = _FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_EACH_TOKEN = {"strategy": "token", "dynamic": True}


class StoredGrid(NamedTuple):
    format: str
    weights: Callable[[Scheme], dict[str, Any]]
    """A config group's `weights`."""
    encode: Callable[[Quantized, Scheme], dict[str, Tensor]]


def fp8_block_weights(block: tuple[int, int]) -> dict[str, Any]:
    return _FP8 | {"strategy": "block", "block_structure": list(block)}


def fp8_group_inputs(size: int) -> dict[str, Any]:
    return _FP8 | {"strategy": "group", "group_size": size, "dynamic": True}


def _integer_weights(scheme: Scheme) -> dict[str, Any]:
    weights = {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.symmetric}
    if scheme.group_size == -1:
        return weights | {"strategy": "channel"}
    return weights | {"strategy": "group", "group_size": scheme.group_size}


def _encode_integers(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    """Codes are packed along the columns, and zero points along the rows."""
    tensors = {
        PACKED_CODES: packing.pack(weight.codes, scheme.bits),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor(weight.codes.shape),
    }
    if not scheme.symmetric:
        tensors["weight_zero_point"] = packing.pack(weight.zeros.T, scheme.bits).T
    return tensors


def _encode_int8(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    return {"weight": (weight.codes ^ scheme.middle).view(torch.int8), "weight_scale": weight.scales}


def _encode_fp8(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    block_rows = max(1, scheme.group_size)
    scales = weight.scales[::block_rows].to(quantizer_of(scheme).scale_dtype)
    return {"weight": weight.codes.view(torch.float8_e4m3fn), "weight_scale": scales}


def _encode_nvfp4(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    assert weight.global_scales is not None
    return {
        PACKED_CODES: _nibbles(weight.codes),
        "weight_scale": (weight.scales * weight.global_scales).to(torch.float8_e4m3fn),
        WEIGHT_GLOBAL_SCALE: weight.global_scales[0],
    }


def _encode_mxfp4(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    """A scale is its float32's exponent field."""
    exponents = weight.scales.view(torch.int32) >> 23
    return {PACKED_CODES: _nibbles(weight.codes), "weight_scale": exponents.to(torch.uint8)}


def _nibbles(codes: Tensor) -> Tensor:
    return packing.pack(codes, 4).view(torch.uint8)


KV_CACHE = _FP8 | {"strategy": "tensor", "dynamic": False}
# By a scheme's `grid`.
GRIDS = {
    "integer": StoredGrid(PACKED_FORMAT, _integer_weights, _encode_integers),
    "int4-fp8": StoredGrid(PACKED_FORMAT, _integer_weights, _encode_integers),
    "int8": StoredGrid("int-quantized", _integer_weights, _encode_int8),
    "fp8": StoredGrid(FLOAT_FORMAT, lambda _: _FP8 | {"strategy": "channel"}, _encode_fp8),
    "fp8-block": StoredGrid(FLOAT_FORMAT, lambda _: fp8_block_weights((128, 128)), _encode_fp8),
    "nvfp4": StoredGrid("nvfp4-pack-quantized", lambda _: dict(_NVFP4), _encode_nvfp4),
    "mxfp4": StoredGrid("mxfp4-pack-quantized", lambda _: dict(_MXFP4), _encode_mxfp4),
}
# A config group's `input_activations`.
INPUTS: dict[Activations, dict[str, Any]] = {
    "int8": _INT8 | _EACH_TOKEN,
    "fp8": _FP8 | _EACH_TOKEN,
    "fp8-group": fp8_group_inputs(128),
    "mxfp4": _MXFP4 | {"dynamic": True},
    "nvfp4": _NVFP4 | {"dynamic": "local"},
}
