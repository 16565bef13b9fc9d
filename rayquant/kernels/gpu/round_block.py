"""`round_block` as one Triton launch. A program holds a tile of the block in registers while it sweeps the columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayquant.kernels.gpu.levels import nearest_level
from rayquant.kernels.quantizers.scheme import Scheme

_TILE_ROWS = 32


@triton.jit
def _sweep(  # type: ignore[no-untyped-def]
    wanted, levels, error, target, feedback, scale, zero, columns, rows, top,
    target_batch, target_column, feedback_batch, feedback_row, grid_batch, grid_column,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    batch = tl.program_id(1).to(tl.int64)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    inside, start = row < rows, batch * columns * rows
    places, mask = start + column[:, None] * rows + row[None, :], (column < columns)[:, None] & inside[None, :]
    tile = tl.load(wanted + places, mask=mask, other=0.0)
    for j in range(columns):
        grid_places = batch * grid_batch + j * grid_column + row
        step = tl.load(scale + grid_places, mask=inside, other=1.0)
        offset = tl.load(zero + grid_places, mask=inside, other=0.0)
        value = tl.sum(tl.where(column[:, None] == j, tile, 0.0), axis=0)
        level = nearest_level(value, step, offset, top)
        missed = tl.load(target + batch * target_batch + j * target_column + row, mask=inside, other=0.0) - level * step
        tl.store(levels + start + j * rows + row, level, mask=inside)
        tl.store(error + start + j * rows + row, missed, mask=inside)
        later = (column > j) & (column < columns)
        shares = tl.load(feedback + batch * feedback_batch + column * feedback_row + j, mask=later, other=0.0)
        tile += shares[:, None] * missed[None, :]
    tl.store(wanted + places, tile, mask=mask)


def round_block(
    wanted: Tensor, target: Tensor, feedback: Tensor, scale: Tensor, zero: Tensor, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    assert wanted.is_contiguous()
    batch, columns, rows = wanted.shape
    target, feedback = (tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in (target, feedback))
    scale, zero = scale.contiguous().expand_as(wanted), zero.contiguous().expand_as(wanted)
    levels, error = torch.empty_like(wanted), torch.empty_like(wanted)
    strides = (*target.stride()[:2], *feedback.stride()[:2], *scale.stride()[:2])
    width = triton.next_power_of_2(columns)
    _sweep[triton.cdiv(rows, _TILE_ROWS), batch](
        *(wanted, levels, error, target, feedback, scale, zero, columns, rows, float(scheme.top), *strides),
        COLUMNS=width,
        ROWS=_TILE_ROWS,
        num_warps=max(1, width // 64),
    )
    return levels, error
