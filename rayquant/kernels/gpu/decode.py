"""Packed weights to the model's dtype in one kernel: `(level - zero point) * scale`, with a scale for each block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayquant.kernels.gpu.elements import decode, store_as
from rayquant.kernels.quantizers.decode import Block, Coding

_TILE_ROWS = 8
_TILE_COLUMNS = 256


@triton.jit
def _decode(  # type: ignore[no-untyped-def]
    octets, scales, zeros, weights, all_rows, rows, columns, row_bytes, scale_rows, scale_columns,
    block_rows, zero_point,
    ELEMENT: tl.constexpr, BITS: tl.constexpr, FLIP: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < all_rows) & (column < columns)

    octet = column if BITS == 8 else column * BITS // 8
    stream = tl.load(octets + row * row_bytes + octet, mask=inside, other=0).to(tl.int32)
    if 8 % BITS != 0:
        following = tl.load(octets + row * row_bytes + octet + 1, mask=inside & (octet + 1 < row_bytes), other=0)
        stream |= following.to(tl.int32) << 8
    code = ((stream >> (column * BITS % 8)) & ((1 << BITS) - 1)) ^ FLIP

    scale_row = row // rows * scale_rows + row % rows // block_rows
    block = scale_row * scale_columns + column // BLOCK_COLUMNS
    scale = tl.load(scales + block, mask=inside, other=0.0).to(tl.float32)
    zero = zero_point if zeros is None else tl.load(zeros + block, mask=inside, other=0).to(tl.float32)
    store_as(weights + row * columns + column, (decode(code, ELEMENT) - zero) * scale, inside)


def decode_blocks(
    octets: Tensor, scales: Tensor, zeros: Tensor | None, columns: int, block: Block, coding: Coding, dtype: torch.dtype
) -> Tensor:
    weights = octets.new_empty(*octets.shape[:-1], columns, dtype=dtype)
    all_rows = octets.shape[:-1].numel()
    _decode[triton.cdiv(all_rows, _TILE_ROWS), triton.cdiv(columns, _TILE_COLUMNS)](
        *(octets.contiguous(), scales.contiguous(), None if zeros is None else zeros.contiguous(), weights),
        *(all_rows, octets.shape[-2], columns, octets.shape[-1], *scales.shape[-2:], block[0], coding.zero_point),
        ELEMENT=coding.element,
        BITS=coding.bits,
        FLIP=coding.flip,
        BLOCK_COLUMNS=block[1],
        ROWS=_TILE_ROWS,
        COLUMNS=_TILE_COLUMNS,
    )
    return weights
