"""SGLang's W4AFP8: routed experts as two's complement nibbles, and other linears as DeepSeek's FP8 blocks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.codecs.base import Config, Shapes
from rayquant.formats.declaration import Declaration, with_fused_names
from rayquant.kernels import packing
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import FIXED_SCHEMES, Activations, Scheme

METHOD = "w4afp8"
CODES = "weight"
SCALES = "weight_scale_inv"
TENSORS = (CODES, SCALES)
_BITS = 4
_MIDDLE = 8
_BLOCK = 128


def scale_dtype(model_dtype: str) -> str:
    return "float32"


def obstacle(scheme: Scheme, rows: int, columns: int) -> str | None:
    return None if scheme.name in ("W4AFP8", "FP8_BLOCK") else f"it is {scheme}, and not W4AFP8 or FP8_BLOCK"


def encode(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    scales = weight.scales.float()
    if scheme.is_integer:
        return {CODES: packing.pack(weight.codes ^ _MIDDLE, _BITS).view(torch.int8), SCALES: scales}
    return {CODES: weight.codes.view(torch.float8_e4m3fn), SCALES: scales[::_BLOCK]}


def decode(tensors: Mapping[str, Tensor], config: Config) -> Quantized:
    octets = tensors[CODES]
    scales = tensors[SCALES]
    columns = 2 * octets.shape[1]
    if scales.ndim != 2 or (len(scales), scales.shape[1] * _BLOCK) != (len(octets), columns):
        raise RayquantError(f"its {SCALES} has the shape {list(scales.shape)}, which does not fit its codes.")
    codes = packing.unpack(octets.view(torch.int32), _BITS, columns) ^ _MIDDLE
    return Quantized(codes, scales, torch.full_like(scales, _MIDDLE, dtype=torch.uint8))


def shape(shapes: Shapes, config: Config) -> tuple[int, int]:
    rows, octets = shapes[CODES]
    return rows, 2 * octets


def bits_of(codes: tuple[int, ...], columns: int) -> int:
    return _BITS


def scheme_of(module: str, config: Config) -> Scheme:
    return FIXED_SCHEMES["W4AFP8"]


def activations(module: str, config: Config) -> Activations | None:
    """As vLLM rounds them. SGLang gives the experts' inputs one static scale."""
    return "fp8" if ".experts." in module else "fp8-group"


def describe(declared: Declaration) -> dict[str, Any]:
    has_int4_experts = {scheme.name for scheme in declared.experts.values()} == {"W4AFP8"}
    if not has_int4_experts or any(scheme.is_integer for scheme in declared.linears.values()):
        raise RayquantError("The w4afp8 format holds W4AFP8 for routed experts, and FP8_BLOCK for all other linears.")
    if declared.kv_cache:
        raise RayquantError("The w4afp8 format cannot hold scales for the KV cache.")
    # Only vLLM reads more than the method.
    return {
        "quant_method": METHOD,
        "group_size": _BLOCK,
        "weight_block_size": [_BLOCK, _BLOCK],
        "ignored_layers": with_fused_names(declared.floats),
    }
