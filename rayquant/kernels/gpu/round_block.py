"""`round_block` as one kernel. A program holds some rows of the block in registers while it sweeps the columns."""

import triton
import triton.language as tl
from torch import Tensor

from rayquant.kernels.gpu.elements import encode, nearest_level
from rayquant.kernels.quantizers.base import Quantizer

_TILE_ROWS = 32
# For each thread.
_TILE_COLUMNS = 32


@triton.jit(do_not_specialize=["columns", "group_count", "all_columns"])
def _sweep(  # type: ignore[no-untyped-def]
    wanted, target, shares, groups, scales, zeros, errors, codes, columns, rows, group_count, all_columns,
    ELEMENT: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    matrix = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = row < rows
    column = tl.arange(0, COLUMNS)
    places = column[:, None] * rows + row[None, :]
    mask = (column < columns)[:, None] & inside[None, :]
    values = tl.load(wanted + matrix * columns * rows + places, mask=mask, other=0.0)
    for j in range(columns):
        solver_column = matrix * all_columns + j
        grid_places = (matrix * group_count + tl.load(groups + solver_column)) * rows + row
        scale = tl.load(scales + grid_places, mask=inside, other=1.0)
        zero = tl.load(zeros + grid_places, mask=inside, other=0.0)
        goal = tl.load(target + solver_column * rows + row, mask=inside, other=0.0)
        later = (column > j) & (column < columns)
        share = tl.load(shares + (matrix * columns + j) * columns + column, mask=later, other=0.0)

        value = tl.sum(tl.where(column[:, None] == j, values, 0.0), axis=0)
        level = nearest_level(value, scale, zero, ELEMENT)
        error = goal - level * scale
        values += share[:, None] * error[None, :]
        tl.store(errors + solver_column * rows + row, error, mask=inside)
        tl.store(codes + solver_column * rows + row, encode(level, zero, ELEMENT), mask=inside)


def round_block(
    wanted: Tensor,
    target: Tensor,
    feedback: Tensor,
    groups: Tensor,
    scales: Tensor,
    zeros: Tensor,
    errors: Tensor,
    codes: Tensor,
    quantizer: Quantizer,
) -> None:
    batch, columns, rows = wanted.shape
    all_columns = solver_columns(target, errors, codes)
    assert batch == 1 or groups.stride(0) == all_columns
    shares = feedback.mT.contiguous()
    width = triton.next_power_of_2(columns)
    _sweep[triton.cdiv(rows, _TILE_ROWS), batch](
        *(wanted.contiguous(), target, shares, groups, scales.contiguous(), zeros.contiguous(), errors, codes),
        *(columns, rows, scales.shape[1], all_columns),
        ELEMENT=quantizer.element,
        COLUMNS=width,
        ROWS=_TILE_ROWS,
        num_warps=max(1, width // _TILE_COLUMNS),
    )


def solver_columns(*blocks: Tensor) -> int:
    """How many columns the contiguous tensors [B, K, N] have that `blocks` are slices of."""
    batch, _, rows = blocks[0].shape
    assert all(block[0].is_contiguous() for block in blocks)
    assert batch == 1 or len({block.stride(0) for block in blocks}) == 1
    return blocks[0].stride(0) // rows
