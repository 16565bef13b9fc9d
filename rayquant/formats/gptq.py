"""GPTQ: codes packed along the columns and stored transposed, with float16 scales."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.declaration import Declaration, tree_pattern, with_fused_names
from rayquant.kernels import packing
from rayquant.kernels.quantized import Quantized
from rayquant.kernels.scheme import Scheme

CODES = "qweight"
TENSORS = (CODES, "qzeros", "scales", "g_idx")


def scale_dtype(model_dtype: str) -> str:
    return "float16"


def obstacle(bits: int, rows: int, columns: int) -> str | None:
    if rows * bits % 32 or columns * bits % 32:
        return f"its {rows} x {columns} weights do not fill whole 32-bit words at {bits} bits"
    return None


def encode(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    columns = weight.codes.shape[1]
    zeros = weight.zeros - 1 if _version(scheme) == "gptq" else weight.zeros
    return {
        CODES: packing.pack(weight.codes, scheme.bits).T,
        "qzeros": packing.pack(zeros.T, scheme.bits),
        "scales": weight.scales.T,
        "g_idx": _plain_groups(columns, weight.scales.shape[1]),
    }


def decode(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> Quantized:
    scales, groups = tensors["scales"].T, tensors["g_idx"]
    bits = tensors[CODES].shape[0] * 32 // len(groups)
    zeros = packing.unpack(tensors["qzeros"], bits, len(scales)).T
    if config.get("checkpoint_format", "gptq") == "gptq":
        zeros = (zeros + 1) & ((1 << bits) - 1)
    plain = torch.equal(groups.cpu(), _plain_groups(len(groups), scales.shape[1]))
    return Quantized(packing.unpack(tensors[CODES].T, bits, len(groups)), scales, zeros, None if plain else groups)


def shape(shapes: Mapping[str, tuple[int, ...]], config: Mapping[str, Any]) -> tuple[int, int]:
    return shapes["scales"][1], shapes["g_idx"][0]


def describe(declared: Declaration) -> dict[str, Any]:
    if declared.fp8 or len({scheme.symmetric for scheme in declared.schemes}) > 1:
        raise RayquantError("The gptq format cannot mix FP8 or two symmetries; use compressed-tensors.")
    scheme = declared.scheme if declared.scheme in declared.schemes else declared.schemes[0]
    patterns = {tree_pattern(name): own for name, own in declared.experts.items()}
    patterns |= {f"{re.escape(n)}$": own for name, own in declared.linears.items() for n in with_fused_names([name])}
    overrides = {f"+:{pattern}": _grid(own) for pattern, own in patterns.items() if own != scheme}
    return {
        "quant_method": "gptq",
        **_grid(scheme),
        "desc_act": False,
        "checkpoint_format": _version(scheme),
        "dynamic": exclusion_rules(declared) | overrides,
    }


def exclusion_rules(declared: Declaration) -> dict[str, dict]:
    names = (f"{re.escape(name)}$" for name in with_fused_names(declared.floats))
    return {f"-:{pattern}": {} for pattern in (*names, *map(tree_pattern, declared.float_trees))}


def _grid(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.symmetric}


def _version(scheme: Scheme) -> str:
    """Version 1 stores `zero - 1`, and has no agreed way to store the zero point 0 of an all-positive group."""
    return "gptq" if scheme.symmetric else "gptq_v2"


def _plain_groups(columns: int, groups: int) -> Tensor:
    return torch.arange(columns, dtype=torch.int32) // -(-columns // groups)
