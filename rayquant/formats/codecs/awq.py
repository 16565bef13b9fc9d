"""AWQ: 4-bit codes with float16 scales, in the layouts of four kernels. They share one config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rayquant.errors import RayquantError
from rayquant.formats.codecs.base import Config, Shapes
from rayquant.formats.codecs.gptq import declared_scheme, exclusion_rules
from rayquant.formats.declaration import Declaration
from rayquant.kernels import packing
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme

_BITS = 4
# How far float16 rounding can take `scale * zero / scale` from a whole number.
_ZERO_TOLERANCE = 0.05
# Without these GPTQModel expects int32 words, whatever the version.
_LAYOUT_KEYS = {"gemv_fast": {"pack_dtype": "int16"}, "llm-awq": {"pack_dtype": "int16", "backend": "llm-awq"}}


@dataclass(frozen=True)
class _Awq:
    version: str
    zeros_name: str = "qzeros"
    CODES = "qweight"

    @property
    def TENSORS(self) -> tuple[str, ...]:
        return self.CODES, self.zeros_name, "scales"

    def scale_dtype(self, model_dtype: str) -> str:
        return "float16"

    def obstacle(self, scheme: Scheme, rows: int, columns: int) -> str | None:
        if scheme.bits != _BITS:
            return f"it holds only 4 bits, not {scheme.bits}"
        return f"its {rows} rows are not a multiple of 8" if rows % 8 else None

    def bits_of(self, codes: tuple[int, ...], columns: int) -> int:
        return _BITS

    def scheme_of(self, module: str, config: Config) -> Scheme:
        """The config does not say whether the codes are symmetric."""
        return declared_scheme(module, {"bits": _BITS, "group_size": _group_size(config), "sym": False})

    def activations(self, module: str, config: Config) -> None:
        return None

    def describe(self, declared: Declaration) -> dict[str, Any]:
        if declared.fp8 or len({scheme.group_size for scheme in declared.schemes}) > 1:
            raise RayquantError("The awq formats cannot mix FP8 or two group sizes; use compressed-tensors.")
        if declared.embedding:
            raise RayquantError("The awq formats cannot hold a quantized embedding; use compressed-tensors.")
        # Matched as substrings, so the dot keeps layer 6 from standing for layer 61.
        trees = [tree if tree.endswith("experts") else f"{tree}." for tree in declared.float_trees]
        return {
            "quant_method": "awq",
            "bits": _BITS,
            "group_size": declared.schemes[0].group_size,
            # Also for symmetric codes: false takes vLLM and SGLang off their fast kernels.
            "zero_point": True,
            "version": self.version,
            **_LAYOUT_KEYS.get(self.version, {}),
            **({"lm_head": True} if declared.head else {}),
            "modules_to_not_convert": [*declared.floats, *trees],
            # GPTQModel reads only this spelling.
            "dynamic": exclusion_rules(declared),
        }


class Gemm(_Awq):
    """Packed along the rows. A word holds rows 0, 2, 4, 6, 1, 3, 5, 7 of a run of eight."""

    def encode(self, weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
        return {self.CODES: self._pack(weight.codes), "qzeros": self._pack(weight.zeros), "scales": weight.scales.T}

    def decode(self, tensors: Mapping[str, Tensor], config: Config) -> Quantized:
        return Quantized(self._unpack(tensors[self.CODES]), tensors["scales"].T, self._unpack(tensors["qzeros"]))

    def shape(self, shapes: Shapes, config: Config) -> tuple[int, int]:
        return shapes["scales"][1], shapes[self.CODES][0]

    def _pack(self, values: Tensor) -> Tensor:
        return packing.pack(values.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 2).T, _BITS)

    def _unpack(self, words: Tensor) -> Tensor:
        # Transposed while there are still two codes to a byte.
        octets = words.contiguous().view(torch.uint8).T.contiguous().view(-1, 2, 2, len(words)).transpose(1, 2)
        return torch.stack([octets & 15, octets >> 4], 2).view(-1, len(words))


class Gemv(_Awq):
    """Packed along the columns in plain order, with the groups padded."""

    def obstacle(self, scheme: Scheme, rows: int, columns: int) -> str | None:
        return super().obstacle(scheme, rows, columns) or _group_obstacle(scheme, (64, 128), rows, "rows")

    def encode(self, weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
        zeros = packing.pack(_padded(weight.zeros, weight), _BITS)
        return {
            self.CODES: packing.pack(weight.codes, _BITS),
            "qzeros": zeros,
            "scales": _padded(weight.scales, weight),
        }

    def decode(self, tensors: Mapping[str, Tensor], config: Config) -> Quantized:
        columns = 8 * tensors[self.CODES].shape[1]
        groups = _groups(columns, config)
        codes = packing.unpack(tensors[self.CODES], _BITS, columns)
        zeros = packing.unpack(tensors["qzeros"], _BITS, groups)
        return Quantized(codes, tensors["scales"][:, :groups], zeros)

    def shape(self, shapes: Shapes, config: Config) -> tuple[int, int]:
        return shapes["scales"][0], 8 * shapes[self.CODES][1]


class GemvFast(_Awq):
    """Tiles of 4 rows by 64 columns in int16, with each run of 32 columns permuted. Zeros are `-scale * zero`."""

    def obstacle(self, scheme: Scheme, rows: int, columns: int) -> str | None:
        sizes = (-1, 16, 32, 64, 128)
        return super().obstacle(scheme, rows, columns) or _group_obstacle(scheme, sizes, columns, "columns")

    def encode(self, weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
        rows, columns = weight.codes.shape
        # Column 8a + 2b + c of a run goes to position 8b + 4c + a.
        tiles = weight.codes.reshape(rows // 4, 4, columns // 64, 2, 4, 8).permute(0, 2, 1, 3, 5, 4)
        offsets = (-weight.scales.float() * weight.zeros).half()
        if not offsets.is_meta and not offsets.isfinite().all():
            raise RayquantError("the weights are too large for float16 zero points.")
        return {
            self.CODES: packing.pack(tiles.reshape(rows // 4, -1), _BITS).view(torch.int16),
            self.zeros_name: _padded(offsets, weight).T,
            "scales": _padded(weight.scales, weight).T,
        }

    def decode(self, tensors: Mapping[str, Tensor], config: Config) -> Quantized:
        tile_rows, columns = tensors[self.CODES].shape
        tiles = packing.unpack(tensors[self.CODES].view(torch.int32), _BITS, 4 * columns)
        codes = tiles.reshape(tile_rows, columns // 64, 4, 2, 8, 4).permute(0, 2, 1, 3, 5, 4).reshape(-1, columns)
        groups = _groups(columns, config)
        scales = tensors["scales"][:groups].T
        offsets = tensors[self.zeros_name][:groups].T
        zeros = (-offsets.float() / scales.float()).nan_to_num(0)
        if (zeros - zeros.round().clamp(0, 15)).abs().max() > _ZERO_TOLERANCE:
            raise RayquantError(f"its {self.zeros_name} are not whole multiples of its scales.")
        return Quantized(codes, scales, zeros.round().to(torch.uint8))

    def shape(self, shapes: Shapes, config: Config) -> tuple[int, int]:
        return shapes["scales"][1], shapes[self.CODES][1]


def version_of(config: Config) -> str:
    if config.get("backend") == "llm-awq":
        return "llm-awq"
    return str(config.get("version") or config.get("format") or config.get("checkpoint_format") or "gemm").lower()


def _group_size(config: Config) -> int:
    return int(config.get("group_size", config.get("q_group_size", 128)))


def _groups(columns: int, config: Config) -> int:
    return 1 if _group_size(config) == -1 else columns // _group_size(config)


def _group_obstacle(scheme: Scheme, sizes: tuple[int, ...], length: int, axis: str) -> str | None:
    if scheme.group_size not in sizes:
        return f"its kernel takes the group sizes {', '.join(map(str, sizes))}, not {scheme.group_size}"
    return f"its {length} {axis} are not a multiple of 64" if length % 64 else None


def _padded(values: Tensor, weight: Quantized) -> Tensor:
    """[N, G], to a whole number of words of zero points and of runs of 1024 columns."""
    groups = values.shape[1]
    multiple = 8 * max(1, 128 // (weight.codes.shape[1] // groups))
    return pad(values, (0, -groups % multiple))
