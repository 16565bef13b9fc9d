"""QQQ: symmetric 4-bit codes for int8 activations, in tiles of 16 columns by 64 rows.

With groups, a code times `s_group` is rounded to int8, which `s_channel` scales. Without, that int8 is 16 times the
signed code.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.codecs.base import Config, Shapes
from rayquant.formats.codecs.gptq import declared_scheme, exclusion_rules
from rayquant.formats.declaration import Declaration
from rayquant.kernels import packing
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Activations, Scheme

CODES = "B"
TENSORS = (CODES, "s_channel", "s_group")
_BITS = 4
_MIDDLE = 8
_NIBBLE_SHIFT = 16
# Row 64a + 16b + 8c + d and column 16e + 4f + 2g + h, as the axes (a, b, c, d, e, f, g, h), and their order on disk.
_GROUPED_ORDER = (4, 0, 3, 5, 1, 7, 2, 6)
_WHOLE_ORDER = (4, 0, 3, 5, 1, 6, 7, 2)


def scale_dtype(model_dtype: str) -> str:
    return "float32"


def obstacle(scheme: Scheme, rows: int, columns: int) -> str | None:
    if (scheme.bits, scheme.symmetric) != (_BITS, True) or scheme.group_size not in (128, -1):
        return f"it holds only symmetric 4 bits with a group size of 128 or -1, not {scheme}"
    if rows % 64 or columns % 64 or (rows % 128 and columns % 128):
        return f"its kernel's tiles of 64 x 128 or 128 x 64 do not fill {rows} x {columns} weights"
    return None


def encode(weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    rows, columns = weight.codes.shape
    codes = weight.codes.reshape(_axes(rows, columns))
    if weight.row_scales is None:
        tiles = (codes.flip(2) ^ _MIDDLE).permute(_WHOLE_ORDER)
        by_row = weight.scales / _NIBBLE_SHIFT
        by_group = weight.scales.new_empty(0, dtype=torch.float16)
    else:
        tiles = codes.permute(_GROUPED_ORDER)
        by_row = weight.row_scales
        by_group = _interleaved(weight.scales.T, 8, 8, 1)
    return {
        CODES: packing.pack(tiles.reshape(columns // 16, -1), _BITS),
        "s_channel": _interleaved(by_row.T, 4, 4, 2),
        "s_group": by_group,
    }


def decode(tensors: Mapping[str, Tensor], config: Config) -> Quantized:
    rows, columns = shape({CODES: tuple(tensors[CODES].shape)}, config)
    # GPTQModel may leave out the empty tensor of a linear without groups.
    is_whole = "s_group" not in tensors and config.get("group_size") in (-1, columns)
    is_grouped = not is_whole and bool(tensors["s_group"].numel())
    order = _GROUPED_ORDER if is_grouped else _WHOLE_ORDER
    sizes = _axes(rows, columns)
    tiles = packing.unpack(tensors[CODES], _BITS, 16 * rows).reshape([sizes[axis] for axis in order])
    codes = tiles.permute([order.index(axis) for axis in range(len(order))])
    by_row = _interleaved(tensors["s_channel"], 4, 4, 2).T
    if is_grouped:
        scales = _interleaved(tensors["s_group"], 8, 8, 1).T
    else:
        codes = codes.flip(2) ^ _MIDDLE
        scales = by_row * _NIBBLE_SHIFT
    zeros = torch.full_like(scales, _MIDDLE, dtype=torch.uint8)
    return Quantized(codes.reshape(rows, columns), scales, zeros, row_scales=by_row if is_grouped else None)


def shape(shapes: Shapes, config: Config) -> tuple[int, int]:
    return shapes[CODES][1] // 2, 16 * shapes[CODES][0]


def bits_of(codes: tuple[int, ...], columns: int) -> int:
    return _BITS


def scheme_of(module: str, config: Config) -> Scheme:
    group_size = declared_scheme(module, {"bits": _BITS, **config}).group_size
    return Scheme(_BITS, group_size, True, "float32", "qqq", activations="int8")


def activations(module: str, config: Config) -> Activations:
    return "int8"


def describe(declared: Declaration) -> dict[str, Any]:
    if declared.head or declared.embedding or declared.fp8 or len(declared.schemes) > 1:
        raise RayquantError("The qqq format holds one group size, and no FP8, quantized head or embedding.")
    return {
        "quant_method": "qqq",
        "format": "qqq",
        "bits": _BITS,
        "wbits": _BITS,
        "group_size": declared.schemes[0].group_size,
        "sym": True,
        "desc_act": False,
        "dynamic": exclusion_rules(declared),
    }


def _axes(rows: int, columns: int) -> tuple[int, ...]:
    return rows // 64, 4, 2, 8, columns // 16, 4, 2, 2


def _interleaved(scales: Tensor, *run: int) -> Tensor:
    """Swaps the first two axes of each run of rows, which is its own inverse."""
    return scales.unflatten(1, (-1, *run)).transpose(2, 3).flatten(1)
