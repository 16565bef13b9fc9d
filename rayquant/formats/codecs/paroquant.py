"""ParoQuant: AWQ's gemm layout for the rotated weights, and each linear's own copy of its rotation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.codecs.awq import Gemm
from rayquant.formats.codecs.base import Config
from rayquant.formats.declaration import Declaration
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.kernels.rotation import Rotation

_GROUP_SIZES = (16, 32, 64, 128)


class ParoQuant(Gemm):
    @property
    def TENSORS(self) -> tuple[str, ...]:
        return *super().TENSORS, "pairs", "theta", "channel_scales"

    def obstacle(self, scheme: Scheme, rows: int, columns: int) -> str | None:
        if scheme.group_size not in _GROUP_SIZES:
            return f"it rotates groups of {', '.join(map(str, _GROUP_SIZES))} columns, not {scheme.group_size}"
        return super().obstacle(scheme, rows, columns)

    def encode(self, weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
        rotation = weight.rotation or Rotation.identity(scheme.rotations, weight.codes.shape[1], scheme.group_size)
        own = {"pairs": rotation.pairs, "theta": rotation.angles, "channel_scales": rotation.scales[None]}
        return super().encode(weight, scheme) | own

    def decode(self, tensors: Mapping[str, Tensor], config: Config) -> Quantized:
        weight = super().decode(tensors, config)
        pairs = tensors["pairs"]
        columns = weight.codes.shape[1]
        width = columns // weight.scales.shape[1]
        rotation = Rotation(pairs, tensors["theta"], tensors["channel_scales"].flatten(), width)
        shapes = pairs.shape[1:], rotation.angles.shape, rotation.scales.shape
        if shapes != ((columns,), (len(pairs), columns // 2), (columns,)):
            raise RayquantError(f"its rotation does not fit its {columns} columns.")
        if (pairs.view(-1, width).sort().values != torch.arange(width, device=pairs.device)).any():
            raise RayquantError("its pairs do not name each channel of a group once.")
        return weight if rotation.is_identity else replace(weight, rotation=rotation)

    def describe(self, declared: Declaration) -> dict[str, Any]:
        """With neither `sym` nor `zero_point`: GPTQModel then applies the stored zero points, and else refuses them."""
        if declared.head or declared.embedding or declared.fp8 or len({s.group_size for s in declared.schemes}) > 1:
            raise RayquantError("The paroquant format holds one group size, and no FP8, quantized head or embedding.")
        kept = ("bits", "group_size", "modules_to_not_convert", "dynamic")
        shared = {key: value for key, value in super().describe(declared).items() if key in kept}
        return {"quant_method": "paroquant", "krot": declared.scheme.rotations, **shared}
