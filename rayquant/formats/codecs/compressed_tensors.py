"""compressed-tensors. Integer codes are packed along the columns, and zero points along the rows.

FP8 is written with a scale for each row, and is read like any other scaled floats.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.declaration import Declaration, tree_pattern, with_fused_names
from rayquant.kernels import packing
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme

CODES = "weight_packed"
TENSORS = (CODES, "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")
_PACKED, _FLOAT = "pack-quantized", "float-quantized"
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_INT8_TOKENS = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True}


def scale_dtype(model_dtype: str) -> str:
    return model_dtype


def obstacle(scheme: Scheme, rows: int, columns: int) -> str | None:
    if scheme.grid == "fp8" and (scheme.bits, scheme.group_size, scheme.symmetric) != (8, -1, True):
        return "it has symmetric 8 bits and a scale for each row, so bits, group_size and asymmetric cannot be set"
    return None


def encode(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    if scheme.grid == "fp8":
        return {"weight": weight.codes.view(torch.float8_e4m3fn), "weight_scale": weight.scales}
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
    fitting = set()
    for weights in _integer_schemes(config):
        bits, size = weights["num_bits"], weights.get("group_size") or -1
        columns = groups * size if size > 0 else words * 32 // bits if groups == 1 else 0
        fitting |= {columns} if words == -(-columns * bits // 32) else set()
    # Twice the bits in half the columns look the same. Then only the content of `weight_shape` tells the width.
    return rows, fitting.pop() if len(fitting) == 1 else 0


def bits_of(codes: tuple[int, ...], columns: int) -> int:
    return codes[1] * 32 // columns


def scheme_of(module: str, config: Mapping[str, Any]) -> Scheme:
    weights = _group_of(module, config)["weights"]
    grid = weights["num_bits"], weights.get("group_size") or -1, weights.get("symmetric", True)
    return Scheme(*grid, int8_inputs=rounds_inputs(module, config))


def rounds_inputs(module: str, config: Mapping[str, Any]) -> bool:
    return any(map(_has_int8_inputs, config["config_groups"].values())) and _has_int8_inputs(_group_of(module, config))


def _has_int8_inputs(group: Mapping[str, Any]) -> bool:
    return _INT8_TOKENS.items() <= (group.get("input_activations") or {}).items()


def _group_of(module: str, config: Mapping[str, Any]) -> Mapping[str, Any]:
    def rank(target: str) -> int:
        """Names come before patterns, and those before classes."""
        if target.startswith("re:"):
            return 2 if re.match(target.removeprefix("re:"), module) else 0
        return 3 if target == module else int(target == ("Embedding" if "embed" in module else "Linear"))

    return max(config["config_groups"].values(), key=lambda group: max(map(rank, group["targets"])))


def describe(declared: Declaration) -> dict[str, Any]:
    """Groups are disjoint, and the routed experts' comes first, which is the one that transformers gives them."""
    groups = [group for scheme in declared.schemes for group in _groups(declared, scheme)]
    if declared.fp8:
        # SGLang takes FP8 blocks only with FP8 activations, and reads the block's size from the group for "Linear".
        weights = _FP8 | {"strategy": "block", "block_structure": list(declared.fp8_block)}
        inputs = _FP8 | {"strategy": "group", "group_size": declared.fp8_block[1], "dynamic": True}
        groups.append({"targets": ["Linear"], "format": _FLOAT, "weights": weights, "input_activations": inputs})
    formats = {group["format"] for group in groups}
    if any(scheme.is_integer for scheme in declared.experts.values()):
        # SGLang goes by this for experts. For linears, every loader goes by the group's own.
        formats = {_PACKED}
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if len(formats) > 1 else formats.pop(),
        "quantization_status": "compressed",
        "ignore": [*with_fused_names(declared.floats), *(f"re:{tree_pattern(tree)}" for tree in declared.float_trees)],
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
    }


def _groups(declared: Declaration, scheme: Scheme) -> Iterator[dict[str, Any]]:
    group = {"format": _FLOAT if scheme.grid == "fp8" else _PACKED, "weights": _weights(scheme)}
    group |= {"input_activations": _INT8_TOKENS} if scheme.int8_inputs else {}
    experts, linears = _expert_targets(declared, scheme), [n for n, own in declared.linears.items() if own == scheme]
    if scheme.grid == "fp8" and experts:
        # The engines have no kernel for FP8 experts with 16-bit activations.
        yield {"targets": experts, **group, "input_activations": _FP8 | {"strategy": "token", "dynamic": True}}
        experts = []
    elif len(declared.schemes) == 1 and not declared.fp8:
        # To the engines, neither the head nor the embedding is a "Linear".
        experts, linears = [], ["Linear", *declared.head, *declared.embedding]
    # vLLM gives some families' embedding no name.
    classes = ["Embedding"] if set(declared.embedding) & set(linears) else []
    if experts or linears:
        # SGLang finds a fused linear by its parts only in some families, and only if no class matches it.
        yield {"targets": [*experts, *with_fused_names(linears), *classes], **group}


def _expert_targets(declared: Declaration, scheme: Scheme) -> list[str]:
    experts = [name for name, own in declared.experts.items() if own == scheme]
    # By layer alone, since loaders differ in what they call the block and the projections.
    layers = dict.fromkeys(map(_layer_pattern, experts))
    within = "" if len(experts) == len(declared.experts) else rf"\b({'|'.join(layers)})\b.*"
    return [rf"re:.*{within}\.experts\..*"] if experts else []


def _layer_pattern(module: str) -> str:
    """Layers for multi-token prediction may be numbered from 0 again."""
    layer = re.sub(r".*?((mtp\.)?\w+\.\d+)\..*", r"\1", module)
    return re.escape(layer) if layer.startswith("mtp.") else rf"(?<!mtp\.){re.escape(layer)}"


def _weights(scheme: Scheme) -> dict[str, Any]:
    # The engines pin older releases of the library, which refuse keys that they do not know: none here is optional.
    weights = _FP8 if scheme.grid == "fp8" else {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.symmetric}
    if scheme.group_size == -1:
        return weights | {"strategy": "channel"}
    return weights | {"strategy": "group", "group_size": scheme.group_size}


def _integer_schemes(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    declared = (group.get("weights") for group in config["config_groups"].values())
    return [weights for weights in declared if weights and weights.get("type", "int") == "int"]
