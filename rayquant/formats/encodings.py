"""Telling from headers which stored tensors make up each weight, and how they are decoded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from rayquant.errors import RayquantError
from rayquant.formats import adapter, fused_experts
from rayquant.formats.codecs import scaled_floats
from rayquant.formats.containers.safetensors import Entry, Padding
from rayquant.formats.registry import format_of

Quantization = Mapping[str, Any]
READ_METHODS = ("compressed-tensors", "gptq", "awq", "paroquant", "qqq", "fp8", "fbgemm_fp8", "mxfp4")
_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_ACTIVATION_SCALES = ("input_scale", "activation_scale", "input_global_scale", "qscale_act")


@dataclass(frozen=True)
class Weight:
    """One tensor as the model sees it."""

    pieces: dict[str, Entry]
    """What is read for it. The values come first."""
    shape: tuple[int, ...]
    encoding: Literal["plain", "integers", "floats", "mxfp4-stack"] = "plain"
    block: scaled_floats.Block = (1, 1)
    padding: Padding | None = None

    def padded(self, padding: Padding) -> "Weight":
        shape = list(self.shape)
        shape[padding.axis] = padding.size
        return replace(self, shape=tuple(shape), padding=padding)

    @property
    def values(self) -> Entry:
        return next(iter(self.pieces.values()))

    def slice(self, index: int) -> "Weight":
        """One member of a stack."""
        pieces = {
            name: replace(entry, offset=entry.offset + index * (entry.nbytes // entry.shape[0]), shape=entry.shape[1:])
            for name, entry in self.pieces.items()
        }
        return replace(self, pieces=pieces, shape=self.shape[1:])


def check_readable(quantization: Quantization) -> None:
    if (method := quantization.get("quant_method")) not in READ_METHODS:
        raise RayquantError(f"it is quantized with {method}, and only {', '.join(READ_METHODS)} are read.")
    for key in ("transform_config", "sparsity_config"):
        if quantization.get(key) and quantization[key].get("format") != "dense":
            raise RayquantError(f"it has a {key}, which is not read.")


def weights_of(entries: Mapping[str, Entry], quantization: Quantization | None) -> dict[str, Weight]:
    """Scales and the like are taken into the weight that they belong to, and every other tensor stands for itself."""
    entries = fused_experts.unfused(entries)
    left, weights = dict(entries), {}
    method = quantization.get("quant_method") if quantization else None
    layout, blocks = format_of(quantization or {}), _declared_blocks(quantization or {})

    def take(*keys: str) -> Entry | None:
        found = [left.pop(key) for key in keys if key in left]
        return found[0] if found else None

    for key, entry in entries.items():
        module, _, leaf = key.rpartition(".")
        is_nibbles = (leaf, entry.dtype) in (("weight_packed", "U8"), ("weight", "I8" if method == "fp8" else None))
        if is_nibbles or (entry.dtype in ("F8_E4M3", "F8_E5M2") and "scale" not in leaf):
            name = f"{module}.weight" if is_nibbles else key
            spellings = [f"{module}.{spelling}" for spelling in _WEIGHT_SCALES if name.endswith(".weight")]
            scales = take(f"{key}_scale_inv", f"{key}_scale", *spellings)
            take(f"{key}_activation_scale", *(f"{module}.{spelling}" for spelling in _ACTIVATION_SCALES))
            shape = (*entry.shape[:-1], 2 * entry.shape[-1]) if is_nibbles else entry.shape
            weights[name] = _floats(name, shape, left.pop(key), scales, take(f"{module}.weight_global_scale"), blocks)
        elif leaf.endswith("_blocks") and entry.dtype == "U8" and len(entry.shape) == 4:
            name, (count, rows, groups, _) = key.removesuffix("_blocks"), entry.shape
            values = replace(left.pop(key), shape=(count, rows, 16 * groups))
            found = _floats(name, (count, rows, 32 * groups), values, take(f"{name}_scales"), None, [(1, 32)])
            weights[name] = replace(found, shape=(count, 32 * groups, rows), encoding="mxfp4-stack")
        elif layout and quantization and leaf == layout.CODES:
            leaves = *layout.TENSORS, *adapter.LEAVES
            pieces = {name: piece for name in leaves if (piece := take(f"{module}.{name}"))}
            take(*(f"{module}.{spelling}" for spelling in _ACTIVATION_SCALES))
            try:
                shape = layout.shape({name: piece.shape for name, piece in pieces.items()}, quantization)
            except KeyError as error:
                raise RayquantError(f"{module} cannot be decoded: {error.args[0]} is missing.") from None
            weights[f"{module}.weight"] = Weight(pieces, shape, "integers")
    for key, entry in left.items():
        if key.endswith(("_scale_inv", ".weight_scale")):
            raise RayquantError(f"{key} is the scale of a weight that is missing, or stored in a way that is not read.")
        if adapter.is_adapters(key) and entry.file.startswith(f"{adapter.FOLDER}/"):
            raise RayquantError(f"its adapter is for {key.rpartition('.')[0]}, which is no packed linear; move it.")
        weights[key] = Weight({"values": entry}, entry.shape)
    return weights


def _floats(
    name: str,
    shape: tuple[int, ...],
    values: Entry,
    scales: Entry | None,
    divisor: Entry | None,
    blocks: list[scaled_floats.Block],
) -> Weight:
    if not scales:
        raise RayquantError(
            f"{name} is stored as {'FP8' if 'F8' in values.dtype else 'FP4'}, and its scale is missing."
        )
    if len(shape) < 2 or not (block := scaled_floats.block_of(shape, scales.shape, blocks)):
        raise RayquantError(
            f"The scales of {name} have the shape {list(scales.shape)}, which does not fit {list(shape)}."
        )
    return Weight(
        {"values": values, "scales": scales} | ({"divisor": divisor} if divisor else {}), shape, "floats", block
    )


def _declared_blocks(quantization: Quantization) -> list[scaled_floats.Block]:
    groups = (group.get("weights") or {} for group in quantization.get("config_groups", {}).values())
    default = (128, 128) if quantization.get("quant_method") == "fp8" else None
    declared = (quantization.get("weight_block_size") or default, *(group.get("block_structure") for group in groups))
    return [(block[0], block[1]) for block in declared if block]
