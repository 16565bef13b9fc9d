"""A grid in one file, as docs/extending.md describes it: eight uneven levels, and super-blocks of four groups."""

import torch

from rayquant.kernels.quantizers.base import Quantizer
from rayquant.kernels.quantizers.elements import Integers, Table


class ToyQuantizer(Quantizer):
    element = Table((-8.0, -5.0, -2.5, -0.75, 0.75, 2.5, 5.0, 8.0))
    factors = (0.7, 0.85, 1.0, 1.15)
    scale_type = Integers(6)
    scale_range = (1.0, 63.0)
    scale_dtype = torch.float32
    has_fine_scales = False

    def outer_scales(self, linears):
        return [self._super_block_scales(linear) for linear in linears]

    def _super_block_scales(self, linear):
        peaks = self.grouped(linear).abs().amax(-1).float()
        scales = [block.amax(-1, keepdim=True).expand_as(block) for block in peaks.split(4, -1)]
        return (torch.cat(scales, -1) / (8 * 54)).clamp(min=1e-7).half().float()
