"""The rounding of a linear's input in one kernel, with no float32 copy of the activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayquant.kernels.gpu.elements import nearest, store_as
from rayquant.kernels.quantizers.activations import InputGrid
from rayquant.kernels.quantizers.elements import Integers

_TILE_VALUES = 2048
_WHOLE_NUMBERS = Integers(8)


@triton.jit
def _round(  # type: ignore[no-untyped-def]
    tokens, global_scales, rounded, groups, token_groups, columns, width, global_stride, reach, highest, most_scale,
    ELEMENT: tl.constexpr, SCALE_TYPE: tl.constexpr, GROUPS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    token = group // token_groups
    first_column = group % token_groups * width
    offset = tl.arange(0, COLUMNS)[None, :]

    peak = tl.zeros([GROUPS, 1], tl.float32)
    for start in range(0, width, COLUMNS):
        column = first_column + start + offset
        value = tl.load(tokens + token * columns + column, mask=(group < groups) & (column < columns), other=0.0)
        peak = tl.maximum(peak, tl.max(tl.abs(value.to(tl.float32)), axis=1, keep_dims=True))
    scale = tl.div_rn(peak, reach)
    if global_scales is not None:
        global_scale = tl.load(global_scales + token * global_stride, mask=group < groups, other=1.0)
        scale = tl.div_rn(nearest(scale * global_scale, 1e-30, most_scale, SCALE_TYPE), global_scale)
    else:
        scale = nearest(scale, 1e-30, most_scale, SCALE_TYPE)
    scale = tl.maximum(scale, 1e-30)

    for start in range(0, width, COLUMNS):
        column = first_column + start + offset
        inside = (group < groups) & (column < columns)
        value = tl.load(tokens + token * columns + column, mask=inside, other=0.0).to(tl.float32)
        level = nearest(tl.div_rn(value, scale), -highest, highest, ELEMENT)
        # Clamping would hide a NaN or an infinity from the checks further on.
        result = tl.where(tl.abs(value) < float("inf"), level * scale, value)
        store_as(rounded + token * columns + column, result, inside)


def round_tokens(tokens: Tensor, global_scales: Tensor | None, grid: InputGrid) -> Tensor:
    count, columns = tokens.shape
    width = columns if grid.group_size == -1 else grid.group_size
    token_groups = triton.cdiv(columns, width)
    tile_columns = _TILE_VALUES if grid.group_size == -1 else width
    tile_groups = _TILE_VALUES // tile_columns
    rounded = torch.empty_like(tokens, memory_format=torch.contiguous_format)
    _round[(triton.cdiv(count * token_groups, tile_groups),)](
        *(tokens.contiguous(), global_scales, rounded, count * token_groups, token_groups, columns, width),
        0 if global_scales is None else global_scales.stride(0),
        *(grid.reach, grid.element.highest if grid.element else grid.reach, grid.scale_type.highest),
        ELEMENT=grid.element or _WHOLE_NUMBERS,
        SCALE_TYPE=grid.scale_type,
        GROUPS=tile_groups,
        COLUMNS=tile_columns,
    )
    return rounded
