"""`gathered_grams` in one launch. A program sums one tile of the upper triangle over all of one run, and mirrors it.

So no two programs write to the same place, and the order of summation is fixed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_COLUMNS = 128
# Of one column's values in a step, so that the tiles take the same shared memory in every dtype.
_STEP_BYTES = 128


@triton.jit
def _weighted_rows(rows, gate, live, column, columns):  # type: ignore[no-untyped-def]
    values = tl.load(rows[:, None] + column[None, :], mask=live[:, None] & (column < columns)[None, :], other=0.0)
    return (values.to(tl.float32) * gate[:, None]).to(values.dtype)


@triton.jit
def _gram(  # type: ignore[no-untyped-def]
    inputs, tokens, gates, bounds, grams, columns, COLUMNS: tl.constexpr, SLOTS: tl.constexpr
):
    across = tl.program_id(0)
    down = tl.program_id(1)
    run = tl.program_id(2).to(tl.int64)
    if down <= across:
        row = down * COLUMNS + tl.arange(0, COLUMNS)
        column = across * COLUMNS + tl.arange(0, COLUMNS)
        first = tl.load(bounds + run)
        end = tl.load(bounds + run + 1)
        total = tl.zeros([COLUMNS, COLUMNS], tl.float32)
        for start in range(first, end, SLOTS):
            slot = start + tl.arange(0, SLOTS)
            rows = inputs + tl.load(tokens + slot, mask=slot < end, other=0) * columns
            gate = tl.load(gates + slot, mask=slot < end, other=0.0).to(tl.float32)
            left = _weighted_rows(rows, gate, slot < end, row, columns)
            right = _weighted_rows(rows, gate, slot < end, column, columns)
            total = tl.dot(tl.trans(left), right, total, input_precision="ieee")
        gram = grams + run * columns * columns
        mask = (row < columns)[:, None] & (column < columns)[None, :]
        tl.store(gram + row.to(tl.int64)[:, None] * columns + column[None, :], total, mask=mask)
        if down < across:
            tl.store(gram + column.to(tl.int64)[None, :] * columns + row[:, None], total, mask=mask)


def gathered_grams(inputs: Tensor, tokens: Tensor, gates: Tensor, bounds: Tensor) -> Tensor:
    runs = len(bounds) - 1
    columns = inputs.shape[1]
    grams = inputs.new_empty(runs, columns, columns, dtype=torch.float32)
    tiles = triton.cdiv(columns, _TILE_COLUMNS)
    _gram[tiles, tiles, runs](
        *(tensor.contiguous() for tensor in (inputs, tokens, gates, bounds)),
        *(grams, columns),
        COLUMNS=_TILE_COLUMNS,
        SLOTS=_STEP_BYTES // inputs.itemsize,
        num_warps=8,
    )
    return grams
