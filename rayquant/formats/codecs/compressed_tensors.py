"""compressed-tensors, whose config gives each group of modules a scheme of its own."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.codecs.base import Config, Shapes
from rayquant.formats.codecs.compressed_grids import (
    FLOAT_FORMAT,
    GRIDS,
    INPUTS,
    KV_CACHE,
    PACKED_CODES,
    PACKED_FORMAT,
    fp8_block_weights,
    fp8_group_inputs,
)
from rayquant.formats.declaration import Declaration, tree_pattern, with_fused_names
from rayquant.kernels import packing
from rayquant.kernels.quantizers.decode import Coding, decode_blocks
from rayquant.kernels.quantizers.elements import Integers
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Activations, Scheme

CODES = PACKED_CODES
TENSORS = (CODES, "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")


def scale_dtype(model_dtype: str) -> str:
    return model_dtype


def obstacle(scheme: Scheme, rows: int, columns: int) -> str | None:
    if scheme.grid == "fp8" and (scheme.bits, scheme.group_size, scheme.symmetric) != (8, -1, True):
        return "it has symmetric 8 bits and a scale for each row, so bits, group_size and asymmetric cannot be set"
    return None


def encode(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    return GRIDS[scheme.grid].encode(weight, scheme)


def decode(tensors: Mapping[str, Tensor], config: Config) -> Quantized:
    columns, bits, zeros = _layout(tensors, config)
    scales = tensors["weight_scale"]
    if zeros is None:
        zeros = torch.full_like(scales, 1 << (bits - 1), dtype=torch.uint8)
    return Quantized(packing.unpack(tensors[CODES], bits, columns), scales, zeros, tensors.get("weight_g_idx"))


def dequantize(tensors: Mapping[str, Tensor], config: Config, dtype: torch.dtype) -> Tensor:
    """As `decode` would give it, straight from the packed words. Groups must be runs of columns."""
    columns, bits, zeros = _layout(tensors, config)
    scales = tensors["weight_scale"]
    block = (1, columns // scales.shape[1])
    coding = Coding(Integers(bits), bits, zero_point=float(1 << (bits - 1)))
    return decode_blocks(tensors[CODES].view(torch.uint8), scales, zeros, columns, block, coding, dtype)


def _layout(tensors: Mapping[str, Tensor], config: Config) -> tuple[int, int, Tensor | None]:
    """The columns, the bits, and the zero points if there are any."""
    rows, columns = tensors["weight_shape"].tolist()
    words = tensors[CODES]
    scales = tensors["weight_scale"]
    declared = {weights["num_bits"] for weights in _integer_weights(config)}
    fitting = [bits for bits in declared if words.shape[1] == _words(columns, bits)]
    if words.dtype != torch.int32 or len(fitting) != 1:
        raise RayquantError(f"its {CODES} does not hold integers of the width that the config declares.")
    if scales.ndim != 2 or len(scales) != len(words) or columns % scales.shape[1]:
        raise RayquantError(f"its weight_scale has the shape {list(scales.shape)}, which does not fit its codes.")
    bits = fitting[0]
    if "weight_zero_point" not in tensors:
        return columns, bits, None
    return columns, bits, packing.unpack(tensors["weight_zero_point"].T, bits, rows).T


def shape(shapes: Shapes, config: Config) -> tuple[int, int]:
    rows, words = shapes[CODES]
    groups = shapes["weight_scale"][-1]
    if "weight_shape" not in shapes:
        raise KeyError("weight_shape")
    fitting = set()
    for weights in _integer_weights(config):
        bits = weights["num_bits"]
        size = weights.get("group_size") or -1
        if size < 0 and groups > 1:
            continue
        columns = groups * size if size > 0 else words * 32 // bits
        if words == _words(columns, bits):
            fitting.add(columns)
    # Twice the bits in half the columns look the same. Then only the content of `weight_shape` tells the width.
    return rows, fitting.pop() if len(fitting) == 1 else 0


def bits_of(codes: tuple[int, ...], columns: int) -> int:
    return codes[1] * 32 // columns


def scheme_of(module: str, config: Config) -> Scheme:
    weights = _group_of(module, config)["weights"]
    return Scheme(
        weights["num_bits"],
        weights.get("group_size") or -1,
        weights.get("symmetric", True),
        activations=activations(module, config),
    )


def activations(module: str, config: Config) -> Activations | None:
    """None too where they are rounded in a way that is not simulated, such as by a static scale for FP8."""
    if not any(map(_activations_of, config["config_groups"].values())):
        return None
    return _activations_of(_group_of(module, config))


def describe(declared: Declaration) -> dict[str, Any]:
    """Groups are disjoint, and the routed experts' comes first, which is the one that transformers gives them."""
    groups = [group for scheme in declared.schemes for group in _groups(declared, scheme)]
    groups += _fp8_block_groups(declared)
    formats = {group["format"] for group in groups}
    if any(scheme.is_integer for scheme in declared.experts.values()):
        # SGLang goes by this for experts. For linears, every loader goes by the group's own.
        formats = {PACKED_FORMAT}
    config = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if len(formats) > 1 else formats.pop(),
        "quantization_status": "compressed",
        "ignore": [*with_fused_names(declared.floats), *(f"re:{tree_pattern(tree)}" for tree in declared.float_trees)],
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
    }
    return config | {"kv_cache_scheme": dict(KV_CACHE)} if declared.kv_cache else config


def _groups(declared: Declaration, scheme: Scheme) -> Iterator[dict[str, Any]]:
    grid = GRIDS[scheme.grid]
    group = {"format": grid.format, "weights": grid.weights(scheme)}
    if scheme.activations:
        group["input_activations"] = INPUTS[scheme.activations]
    experts = _expert_targets(declared, scheme)
    linears = [name for name, own in declared.linears.items() if own == scheme]
    if len(declared.schemes) == 1 and not declared.fp8:
        # To the engines, neither the head nor the embedding is a "Linear".
        yield {"targets": _with_names(declared, ["Linear", *declared.head, *declared.embedding]), **group}
        return
    if scheme.grid == "fp8-block":
        linears = []
    if experts or linears:
        yield {"targets": [*experts, *_with_names(declared, linears)], **group}


def _with_names(declared: Declaration, linears: list[str]) -> list[str]:
    """And the other names that the engines know them by."""
    # vLLM gives some families' embedding no name.
    classes = ["Embedding"] if set(declared.embedding) & set(linears) else []
    # SGLang finds a fused linear by its parts only in some families, and only if no class matches it.
    return [*with_fused_names(linears), *classes]


def _fp8_block_groups(declared: Declaration) -> list[dict[str, Any]]:
    """SGLang takes FP8 blocks only with FP8 activations, and reads the block's size from the group for "Linear"."""
    is_mixed = len(declared.schemes) > 1
    has_own_blocks = any(scheme.grid == "fp8-block" for scheme in declared.schemes)
    if has_own_blocks and declared.fp8_block != (128, 128):
        raise RayquantError("FP8_BLOCK cannot be mixed with linears that keep FP8 blocks of another size.")
    if not (declared.fp8 or (has_own_blocks and is_mixed)):
        return []
    weights = fp8_block_weights(declared.fp8_block)
    inputs = fp8_group_inputs(declared.fp8_block[1])
    return [{"targets": ["Linear"], "format": FLOAT_FORMAT, "weights": weights, "input_activations": inputs}]


def _expert_targets(declared: Declaration, scheme: Scheme) -> list[str]:
    experts = [name for name, own in declared.experts.items() if own == scheme]
    if not experts:
        return []
    if len(experts) == len(declared.experts):
        return [r"re:.*\.experts\..*"]
    # By layer alone, since loaders differ in what they call the block and the projections.
    layers = "|".join(dict.fromkeys(map(_layer_pattern, experts)))
    return [rf"re:.*\b({layers})\b.*\.experts\..*"]


def _layer_pattern(module: str) -> str:
    """Layers for multi-token prediction may be numbered from 0 again."""
    layer = re.sub(r".*?((mtp\.)?\w+\.\d+)\..*", r"\1", module)
    return re.escape(layer) if layer.startswith("mtp.") else rf"(?<!mtp\.){re.escape(layer)}"


def _activations_of(group: Config) -> Activations | None:
    declared = group.get("input_activations") or {}
    for kind, inputs in INPUTS.items():
        # Older releases of the library do not write the scales' dtype.
        if all(declared.get(key) == value for key, value in inputs.items() if key != "scale_dtype"):
            return kind
    return None


def _group_of(module: str, config: Config) -> Config:
    """Names come before patterns, and those before classes."""
    groups: list[Config] = list(config["config_groups"].values())
    module_class = "Embedding" if "embed" in module else "Linear"

    def has_pattern(group: Config) -> bool:
        patterns = (target.removeprefix("re:") for target in group["targets"] if target.startswith("re:"))
        return any(re.match(pattern, module) for pattern in patterns)

    by_name = (group for group in groups if module in group["targets"])
    by_class = (group for group in groups if module_class in group["targets"])
    return next(chain(by_name, filter(has_pattern, groups), by_class, groups))


def _integer_weights(config: Config) -> list[dict[str, Any]]:
    declared = (group.get("weights") for group in config["config_groups"].values())
    return [weights for weights in declared if weights and weights.get("type", "int") == "int"]


def _words(columns: int, bits: int) -> int:
    return -(-columns * bits // 32)
