"""AWQ, `gemm` layout: 4-bit codes packed along the rows in an interleaved order, with float16 scales."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.declaration import Declaration
from rayquant.formats.gptq import exclusion_rules
from rayquant.kernels import packing
from rayquant.kernels.quantized import Quantized
from rayquant.kernels.scheme import Scheme

CODES = "qweight"
TENSORS = (CODES, "qzeros", "scales")
_BITS = 4


def scale_dtype(model_dtype: str) -> str:
    return "float16"


def obstacle(bits: int, rows: int, columns: int) -> str | None:
    if bits != _BITS:
        return f"it holds only 4 bits, not {bits}"
    return f"its {rows} rows are not a multiple of 8" if rows % 8 else None


def encode(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    return {CODES: _pack_rows(weight.codes), "qzeros": _pack_rows(weight.zeros), "scales": weight.scales.T}


def decode(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> Quantized:
    if (layout := config.get("version", config.get("format", "gemm")).lower()) != "gemm":
        raise RayquantError(f"it has the AWQ layout {layout}, and only gemm is read.")
    return Quantized(_unpack_rows(tensors[CODES]), tensors["scales"].T, _unpack_rows(tensors["qzeros"]))


def shape(shapes: Mapping[str, tuple[int, ...]], config: Mapping[str, Any]) -> tuple[int, int]:
    return shapes["scales"][1], shapes[CODES][0]


def describe(declared: Declaration) -> dict[str, Any]:
    if declared.fp8 or len({scheme.group_size for scheme in declared.schemes}) > 1:
        raise RayquantError("The awq format cannot mix FP8 or two group sizes; use compressed-tensors.")
    # Matched as substrings, so the dot keeps layer 6 from standing for layer 61.
    trees = [tree if tree.endswith("experts") else f"{tree}." for tree in declared.float_trees]
    return {
        "quant_method": "awq",
        "bits": _BITS,
        "group_size": declared.schemes[0].group_size,
        # Also for symmetric codes: false takes vLLM and SGLang off their fast kernels.
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": [*declared.floats, *trees],
        # GPTQModel reads only this spelling.
        "dynamic": exclusion_rules(declared),
    }


def _pack_rows(values: Tensor) -> Tensor:
    """[N, K] to [K, N / 8]. A word holds rows 0, 2, 4, 6, 1, 3, 5, 7 of a run of eight."""
    return packing.pack(values.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 2).T, _BITS)


def _unpack_rows(words: Tensor) -> Tensor:
    values = packing.unpack(words, _BITS, 8 * words.shape[1]).T
    return values.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2).contiguous()
