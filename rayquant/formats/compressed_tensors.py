"""compressed-tensors, `pack-quantized`: codes packed along the columns, zero points along the rows."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.declaration import Declaration, tree_pattern
from rayquant.kernels import packing
from rayquant.kernels.quantized import Quantized
from rayquant.kernels.scheme import Scheme

CODES = "weight_packed"
TENSORS = (CODES, "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")
_PACKED = "pack-quantized"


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
    declared = {weights["num_bits"] for weights in _integer_schemes(config)}
    fitting = [bits for bits in declared if words.shape[1] == -(-columns * bits // 32)]
    if words.dtype != torch.int32 or len(fitting) != 1:
        raise RayquantError(f"its {CODES} does not hold integers of the width that the config declares.")
    bits = fitting[0]
    if "weight_zero_point" in tensors:
        zeros = packing.unpack(tensors["weight_zero_point"].T, bits, rows).T
    else:
        zeros = torch.full_like(scales, 1 << (bits - 1), dtype=torch.uint8)
    return Quantized(packing.unpack(words, bits, columns), scales, zeros, tensors.get("weight_g_idx"))


def shape(shapes: Mapping[str, tuple[int, ...]], config: Mapping[str, Any]) -> tuple[int, int]:
    (rows, words), groups = shapes[CODES], shapes["weight_scale"][-1]
    if "weight_shape" not in shapes:
        raise KeyError("weight_shape")
    for weights in _integer_schemes(config):
        columns = groups * (weights.get("group_size") or 0)
        if words == -(-columns * weights["num_bits"] // 32):
            return rows, columns
    widths = [weights["num_bits"] for weights in _integer_schemes(config) if (weights.get("group_size") or -1) < 0]
    # Whole-row scales do not tell the width, if the config has several. Only `weight_shape` does.
    return rows, words * 32 // widths[0] if len(set(widths)) == 1 else 0


def describe(declared: Declaration) -> dict[str, Any]:
    """Groups are disjoint, and the routed experts' comes first, which is the one that transformers gives them."""
    is_uniform = len(declared.schemes) == 1 and not declared.fp8
    groups = [
        {"targets": ["Linear"] if is_uniform else targets, "format": _PACKED, "weights": _weights(scheme)}
        for scheme, targets in _targets(declared)
    ]
    if declared.fp8:
        # SGLang takes FP8 blocks only with FP8 activations, and reads the block's size from the group for "Linear".
        floats = {"num_bits": 8, "type": "float", "symmetric": True}
        weights = floats | {"strategy": "block", "block_structure": list(declared.fp8_block)}
        inputs = floats | {"strategy": "group", "group_size": declared.fp8_block[1], "dynamic": True}
        groups.append(
            {"targets": ["Linear"], "format": "float-quantized", "weights": weights, "input_activations": inputs}
        )
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if declared.fp8 else _PACKED,
        "quantization_status": "compressed",
        "ignore": [*declared.floats, *(f"re:{tree_pattern(tree)}" for tree in declared.float_trees)],
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
    }


def _targets(declared: Declaration) -> Iterator[tuple[Scheme, list[str]]]:
    for scheme in declared.schemes:
        experts = [name for name, own in declared.experts.items() if own == scheme]
        # By layer alone, since loaders differ in what they call the block and the projections.
        layers = dict.fromkeys(map(_layer_pattern, experts))
        within = "" if len(experts) == len(declared.experts) else rf"\b({'|'.join(layers)})\b.*"
        patterns = [rf"re:.*{within}\.experts\..*"] if experts else []
        yield scheme, [*patterns, *(name for name, own in declared.linears.items() if own == scheme)]


def _layer_pattern(module: str) -> str:
    """Layers for multi-token prediction may be numbered from 0 again."""
    layer = re.sub(r".*?((mtp\.)?\w+\.\d+)\..*", r"\1", module)
    return re.escape(layer) if layer.startswith("mtp.") else rf"(?<!mtp\.){re.escape(layer)}"


def _weights(scheme: Scheme) -> dict[str, Any]:
    # The engines pin older releases of the library, which refuse keys that they do not know: none here is optional.
    weights = {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.symmetric}
    if scheme.group_size == -1:
        return weights | {"strategy": "channel"}
    return weights | {"strategy": "group", "group_size": scheme.group_size}


def _integer_schemes(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    declared = (group.get("weights") for group in config["config_groups"].values())
    return [weights for weights in declared if weights and weights.get("type", "int") == "int"]
