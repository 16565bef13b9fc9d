"""torch's own 4-bit products. Their layout differs between processors, so it is never stored or sent."""

from functools import cache

import torch
from torch import Tensor

BLOCK_ROWS = 64
"""Packed rows can be cut at multiples of this."""
_GROUP_SIZES = (256, 128, 64, 32)
_CUDA_INNER_TILES = 2


def group_size_for(width: int, dtype: torch.dtype, device: torch.device) -> int | None:
    """The largest group of the kernel's that divides `width`, if there is a kernel."""
    if not _has_kernel(dtype, device):
        return None
    return next((size for size in _GROUP_SIZES if width % size == 0), None)


def _has_kernel(dtype: torch.dtype, device: torch.device) -> bool:
    if device.type == "cuda":
        return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu"


def pack(codes: Tensor) -> Tensor:
    """uint8 [N, K], with N a multiple of `BLOCK_ROWS`."""
    if codes.is_cuda:
        return torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], _CUDA_INNER_TILES)
    return torch._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)


def unpack(words: Tensor, columns: int) -> Tensor:
    nibbles = _nibbles(words, columns)
    return nibbles.index_select(1, _places(columns, words.device)).view(-1, columns)


def rows_of(words: Tensor, rows: slice) -> Tensor:
    rows_per_index = 8 if words.is_cuda else 1
    return words[rows.start // rows_per_index : rows.stop // rows_per_index]


def product(inputs: Tensor, words: Tensor, group_size: int, grid: Tensor) -> Tensor:
    """`grid` [G, N, 2] holds each group's step, and the value of the code 8."""
    kernel = torch._weight_int4pack_mm if inputs.is_cuda else torch._weight_int4pack_mm_for_cpu
    return kernel(inputs.contiguous(), words, group_size, grid)


def _nibbles(words: Tensor, columns: int) -> Tensor:
    octets = words.view(torch.uint8).reshape(-1, BLOCK_ROWS * columns // 2)
    return torch.cat([octets & 15, octets >> 4], 1)


@cache
def _places(columns: int, device: torch.device) -> Tensor:
    """Where each code of a block of rows ends up, found by packing the codes' own indices a digit at a time."""
    indices = torch.arange(BLOCK_ROWS * columns, device=device).view(BLOCK_ROWS, columns)
    shifts = range(0, (BLOCK_ROWS * columns).bit_length(), 4)
    digits = (_nibbles(pack((indices >> shift & 15).to(torch.uint8)), columns)[0].long() << shift for shift in shifts)
    return torch.stack(list(digits)).sum(0).argsort().int()
