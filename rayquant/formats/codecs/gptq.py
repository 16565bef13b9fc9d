"""GPTQ: codes packed along the columns and stored transposed, with float16 scales."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.codecs.base import Config, Shapes
from rayquant.formats.declaration import Declaration, tree_pattern, with_fused_names
from rayquant.kernels import packing
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme

V1 = "gptq"
V2 = "gptq_v2"


@dataclass(frozen=True)
class Gptq:
    """Version 1 stores `zero - 1`, and has no agreed way to store the zero point 0 of an all-positive group."""

    symmetric_version: str
    """Asymmetric codes are always written as version 2."""
    CODES = "qweight"
    TENSORS = (CODES, "qzeros", "scales", "g_idx")

    def scale_dtype(self, model_dtype: str) -> str:
        return "float16"

    def obstacle(self, scheme: Scheme, rows: int, columns: int) -> str | None:
        if scheme.bits not in (2, 3, 4, 8):
            return f"it holds 2, 3, 4 or 8 bits, not {scheme.bits}"
        if rows * scheme.bits % 32 or columns * scheme.bits % 32:
            return f"its {rows} x {columns} weights do not fill whole 32-bit words at {scheme.bits} bits"
        return None

    def encode(self, weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
        zeros = weight.zeros - 1 if self._version(scheme) == V1 else weight.zeros
        return {
            self.CODES: packing.pack(weight.codes, scheme.bits).T,
            "qzeros": packing.pack(zeros.T, scheme.bits),
            "scales": weight.scales.T,
            "g_idx": _groups_in_order(weight.codes.shape[1], weight.scales.shape[1]),
        }

    def decode(self, tensors: Mapping[str, Tensor], config: Config) -> Quantized:
        scales = tensors["scales"].T
        groups = tensors["g_idx"]
        bits = self.bits_of(tensors[self.CODES].shape, len(groups))
        if bits not in (2, 3, 4, 8):
            raise RayquantError(f"it has {bits} bits, which GPTQModel packs in another way.")
        zeros = _zeros(tensors["qzeros"], bits, len(scales), config).T
        is_in_order = torch.equal(groups.cpu(), _groups_in_order(len(groups), scales.shape[1]))
        codes = packing.unpack(tensors[self.CODES].T, bits, len(groups))
        return Quantized(codes, scales, zeros, None if is_in_order else groups)

    def shape(self, shapes: Shapes, config: Config) -> tuple[int, int]:
        return shapes["scales"][1], shapes["g_idx"][0]

    def bits_of(self, codes: tuple[int, ...], columns: int) -> int:
        return codes[0] * 32 // columns

    def scheme_of(self, module: str, config: Config) -> Scheme:
        return declared_scheme(module, config)

    def activations(self, module: str, config: Config) -> None:
        return None

    def describe(self, declared: Declaration) -> dict[str, Any]:
        if declared.fp8 or len({scheme.symmetric for scheme in declared.schemes}) > 1:
            raise RayquantError("The gptq formats cannot mix FP8 or two symmetries; use compressed-tensors.")
        if declared.embedding:
            raise RayquantError("The gptq formats cannot hold a quantized embedding; use compressed-tensors.")
        scheme = declared.scheme if declared.scheme in declared.schemes else declared.schemes[0]
        patterns = {tree_pattern(name): own for name, own in declared.experts.items()}
        for module, own in declared.linears.items():
            patterns |= {f"{re.escape(name)}$": own for name in with_fused_names([module])}
        overrides = {f"+:{pattern}": _grid(own) for pattern, own in patterns.items() if own != scheme}
        return {
            "quant_method": "gptq",
            **_grid(scheme),
            "desc_act": False,
            "checkpoint_format": self._version(scheme),
            **({"lm_head": True} if declared.head else {}),
            "dynamic": exclusion_rules(declared) | overrides,
        }

    def _version(self, scheme: Scheme) -> str:
        return self.symmetric_version if scheme.symmetric else V2


def version_of(config: Config) -> str:
    return str(config.get("checkpoint_format") or config.get("format") or V1).lower()


def declared_scheme(module: str, config: Config) -> Scheme:
    rules = (config.get("dynamic") or {}).items()
    matching = (overrides for pattern, overrides in rules if re.match(pattern.removeprefix("+:"), module))
    own = {**config, **next(matching, {})}
    return Scheme(own["bits"], own["group_size"], own.get("sym", True), "float16")


def exclusion_rules(declared: Declaration) -> dict[str, dict]:
    names = (f"{re.escape(name)}$" for name in with_fused_names(declared.floats))
    return {f"-:{pattern}": {} for pattern in (*names, *map(tree_pattern, declared.float_trees))}


def _zeros(words: Tensor, bits: int, rows: int, config: Config) -> Tensor:
    if version_of(config) == V2:
        return packing.unpack(words, bits, rows)
    if bits != 3 and "gptqmodel" in str((config.get("meta") or {}).get("quantizer")):
        # It subtracts on the whole word, so a zero point of 0 has borrowed from its neighbour.
        return packing.unpack(words + sum(1 << shift for shift in range(0, 32, bits)), bits, rows)
    return (packing.unpack(words, bits, rows) + 1) & ((1 << bits) - 1)


def _grid(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.symmetric}


def _groups_in_order(columns: int, groups: int) -> Tensor:
    return torch.arange(columns, dtype=torch.int32) // -(-columns // groups)
