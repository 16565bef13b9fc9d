"""Small floats with a scale for each block, as large models are released: FP8, MXFP4 and NVFP4.

W8A8's int8 is stored like FP8, and read here too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayquant.kernels.quantizers.decode import CODINGS, Block, decode_blocks
from rayquant.kernels.quantizers.quantized import Quantized


def block_of(shape: tuple[int, ...], scales: tuple[int, ...], declared: list[Block]) -> Block | None:
    """The rows and columns that share a scale, or None if the scales fit no known way. Edge blocks may be partial."""
    rows, columns = shape[-2:]
    grid = (*scales[len(shape) - 2 :], 1, 1)[:2]
    # A declared size comes first, because a matrix of a few rows has one row of scales whatever the block.
    blocks = (*declared, (rows, columns), (1, columns), (1, 32), (1, 16))
    return next((block for block in blocks if (-(-rows // block[0]), -(-columns // block[1])) == grid), None)


@dataclass(frozen=True)
class ScaledFloats:
    """A weight's tensors as they are stored."""

    block: Block
    values: Tensor
    """[..., N, K] of FP8 or int8, or uint8 [..., N, K / 2] that hold two E2M1 values each."""
    scales: Tensor
    divisor: Tensor | None = None
    multiplier: Tensor | None = None
    """NVFP4's global scale, as compressed-tensors and as ModelOpt store it."""

    def block_scales(self) -> Tensor:
        """[..., rows of blocks, columns of blocks]: all that a value is multiplied by."""
        *batch, rows, _ = self.values.shape
        scales = self.scales.reshape(*batch, -(-rows // self.block[0]), -1)
        if scales.element_size() == 1:
            is_e4m3 = scales.dtype == torch.float8_e4m3fn
            scales = (scales if is_e4m3 else scales.view(torch.float8_e8m0fnu)).float()
        if self.divisor is not None:
            return scales.float() / self.divisor
        return scales if self.multiplier is None else scales.float() * self.multiplier

    def decode(self, dtype: torch.dtype) -> Tensor:
        coding = CODINGS[self.values.dtype]
        columns = self.values.shape[-1] * 8 // coding.bits
        octets = self.values.view(torch.uint8)
        return decode_blocks(octets, self.block_scales(), None, columns, self.block, coding, dtype)

    def quantized(self) -> Quantized:
        """One matrix in whole blocks of columns, as the methods hold it."""
        coding = CODINGS[self.values.dtype]
        rows = len(self.values)
        codes = self.values.view(torch.uint8) ^ coding.flip
        if coding.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        scales = self.block_scales().repeat_interleave(self.block[0], 0)[:rows]
        zeros = torch.full_like(scales, coding.zero_point, dtype=torch.uint8)
        divisor = self.divisor if self.multiplier is None else 1 / self.multiplier
        global_scales = None if divisor is None else divisor.reshape(1, 1).repeat(rows, 1)
        return Quantized(codes, scales, zeros, element=coding.element, global_scales=global_scales)
