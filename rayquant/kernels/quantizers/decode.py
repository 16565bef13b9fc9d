"""Stored codes and their blocks' scales to float weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rayquant.kernels import packing
from rayquant.kernels.fast_path import Draws, FastPath
from rayquant.kernels.quantizers.elements import E2M1, E4M3, E5M2, Element, Integers

Block = tuple[int, int]
"""The rows and columns that share a scale."""

_CHUNK_WEIGHTS = 1 << 20
_TORCH_FLOATS = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}


class Coding(NamedTuple):
    """What a row's bytes hold, as a little-endian bit stream."""

    element: Element
    bits: int
    """That a code takes up."""
    zero_point: float = 0.0
    """Where blocks have none of their own."""
    flip: int = 0
    """The bits to invert, which is the sign's in two's complement."""


# By the dtype of the stored values. A uint8 holds two.
CODINGS = {
    torch.float8_e4m3fn: Coding(E4M3, 8),
    torch.float8_e5m2: Coding(E5M2, 8),
    torch.int8: Coding(Integers(8), 8, zero_point=128.0, flip=128),
    torch.uint8: Coding(E2M1, 4),
}


def decode_blocks(
    octets: Tensor, scales: Tensor, zeros: Tensor | None, columns: int, block: Block, coding: Coding, dtype: torch.dtype
) -> Tensor:
    """uint8 [..., N, bytes] to [..., N, columns]. `scales` and `zeros` have an entry for each block."""
    decode = DECODE_BLOCKS.on(octets.device, coding, dtype, zeros is not None)
    return decode(octets, scales, zeros, columns, block, coding, dtype)


def _decode_blocks(
    octets: Tensor, scales: Tensor, zeros: Tensor | None, columns: int, block: Block, coding: Coding, dtype: torch.dtype
) -> Tensor:
    """A few rows at a time, which stay in a CPU's cache."""

    def by_row(values: Tensor) -> Tensor:
        if block[0] > 1:
            values = values.repeat_interleave(block[0], -2)[..., : octets.shape[-2], :]
        return values.flatten(0, -2)[..., None]

    rows = octets.flatten(0, -2)
    row_scales = by_row(scales)
    row_zeros = None if zeros is None else by_row(zeros)
    weights = rows.new_empty(len(rows), columns, dtype=dtype)
    step = max(1, _CHUNK_WEIGHTS // columns) if rows.is_cpu else len(rows) + 1
    for start in range(0, len(rows), step):
        some = slice(start, start + step)
        levels = _levels(rows[some], columns, coding)
        if columns % block[1]:
            levels = pad(levels, (0, -columns % block[1]))
        groups = levels.unflatten(1, (-1, block[1]))
        if row_zeros is not None:
            groups -= row_zeros[some].float()
        elif coding.zero_point:
            groups -= coding.zero_point
        weights[some] = groups.mul_(row_scales[some].float()).flatten(1)[:, :columns]
    return weights.view(*octets.shape[:-1], columns)


def _levels(octets: Tensor, columns: int, coding: Coding) -> Tensor:
    if coding.element in _TORCH_FLOATS:
        return octets.view(_TORCH_FLOATS[coding.element]).float()
    if coding == CODINGS[torch.uint8]:
        levels = E2M1.decode(torch.arange(16, dtype=torch.uint8, device=octets.device))
        pairs = torch.stack([levels.repeat(16), levels.repeat_interleave(16)], 1)
        return pairs.index_select(0, octets.flatten().int()).view(len(octets), -1)[:, :columns]
    codes = octets[:, :columns] if coding.bits == 8 else packing.unpack(octets.view(torch.int32), coding.bits, columns)
    return coding.element.decode(codes ^ coding.flip if coding.flip else codes)


def _trials(draws: Draws, coding: Coding, dtype: torch.dtype, has_zeros: bool) -> Iterator[tuple[Any, ...]]:
    """A stack of two, with partial blocks at both edges."""
    columns = 300
    codes = draws.integers(0, 1 << min(coding.bits, coding.element.bits), 2, 11, columns, dtype=torch.uint8)
    is_number = coding.element.decode(codes).abs() <= coding.element.highest
    octets = packing.pack(codes * is_number, coding.bits).view(torch.uint8)
    zeros = draws.integers(0, 1 << coding.bits, 2, 3, 3, dtype=torch.uint8) if has_zeros else None
    yield octets, draws.normal(2, 3, 3).exp() / 64, zeros, columns, (4, 128), coding, dtype


DECODE_BLOCKS = FastPath(_decode_blocks, "decode:decode_blocks", _trials)
