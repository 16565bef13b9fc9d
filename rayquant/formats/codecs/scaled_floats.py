"""Small floats with a scale for each block, as large models are released: FP8, MXFP4 and NVFP4."""

import torch
from torch import Tensor

from rayquant.kernels.quantizers.elements import E2M1, E4M3
from rayquant.kernels.quantizers.quantized import Quantized

Block = tuple[int, int]


def block_of(shape: tuple[int, ...], scales: tuple[int, ...], declared: list[Block]) -> Block | None:
    """The rows and columns that share a scale, or None if the scales fit no known way. Edge blocks may be partial."""
    rows, columns = shape[-2:]
    grid = (*scales[len(shape) - 2 :], 1, 1)[:2]
    # A declared size comes first, because a matrix of a few rows has one row of scales whatever the block.
    blocks = (*declared, (rows, columns), (1, columns), (1, 32), (1, 16))
    return next((block for block in blocks if (-(-rows // block[0]), -(-columns // block[1])) == grid), None)


def decode(values: Tensor, scales: Tensor, block: Block, dtype: torch.dtype, divisor: Tensor | None = None) -> Tensor:
    """[..., N, K] from FP8 values, or from bytes [..., N, K / 2] that hold two E2M1 values each."""
    if values.ndim > 2:
        return torch.stack([decode(*pair, block, dtype, divisor) for pair in zip(values, scales, strict=True)])
    weight = values.float() if values.is_floating_point() else _from_nibbles(values)
    rows, columns = weight.shape
    scales = plain_scales(rows, block, scales, divisor).repeat_interleave(block[1], 1)[:, :columns]
    whole = rows // block[0]
    weight[: whole * block[0]].view(whole, block[0], columns).mul_(scales[:whole, None])
    weight[whole * block[0] :] *= scales[-1]
    return weight.to(dtype)


def as_quantized(values: Tensor, scales: Tensor, block: Block, divisor: Tensor | None = None) -> Quantized:
    """One matrix of E4M3 or E2M1 values in whole blocks of columns, as the methods hold it."""
    rows = len(values)
    by_row = plain_scales(rows, block, scales, divisor).repeat_interleave(block[0], 0)[:rows]
    zeros = torch.zeros_like(by_row, dtype=torch.uint8)
    octets = values.view(torch.uint8)
    if values.is_floating_point():
        return Quantized(octets, by_row, zeros, element=E4M3)
    codes = torch.stack([octets & 15, octets >> 4], -1).flatten(1)
    return Quantized(codes, by_row, zeros, element=E2M1)


def plain_scales(rows: int, block: Block, scales: Tensor, divisor: Tensor | None = None) -> Tensor:
    """A float32 matrix, with what each block is multiplied by."""
    if scales.element_size() == 1 and scales.dtype != torch.float8_e4m3fn:
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.float().reshape(-(-rows // block[0]), -1)
    return scales if divisor is None else scales / divisor


def _from_nibbles(values: Tensor) -> Tensor:
    levels = E2M1.decode(torch.arange(16, dtype=torch.uint8, device=values.device))
    pairs = torch.stack([levels.repeat(16), levels.repeat_interleave(16)], 1)
    return pairs.index_select(0, values.view(torch.uint8).flatten().int()).view(len(values), -1)
