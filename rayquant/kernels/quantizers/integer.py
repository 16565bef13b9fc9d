"""Evenly spaced levels, with a scale for each group, and a zero point too unless the scheme is symmetric."""

from dataclasses import replace

import torch
from torch import Tensor

from rayquant.kernels.quantizers.base import Grid, Quantizer
from rayquant.kernels.quantizers.elements import INT8_LARGEST, Integers
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme

# By bits. The coarser the grid, the more it pays to clip.
_FACTORS = {
    2: (0.9, 0.75, 0.62, 0.52, 0.44, 0.36),
    3: (1.0, 0.9, 0.82, 0.74, 0.66),
    4: (1.0, 0.95, 0.9, 0.83),
    8: (1.0,),
}
_SOLVER_FACTOR_RANGES = {2: (0.4, 0.9), 3: (0.65, 1.0), 4: (0.84, 1.02), 8: (0.99, 1.02)}


class IntegerQuantizer(Quantizer):
    def __init__(self, scheme: Scheme) -> None:
        super().__init__(scheme)
        self.element = Integers(scheme.bits)
        self.factors = _FACTORS.get(scheme.bits, (1.0,))
        self.zero_point = float(scheme.middle)

    def solver_factors(self, count: int) -> tuple[float, ...]:
        return tuple(torch.linspace(*_SOLVER_FACTOR_RANGES[self.scheme.bits], count).tolist())


class QqqQuantizer(IntegerQuantizer):
    """Its kernel rounds a code times its group's scale to int8, which a scale for the row then multiplies."""

    def stored(self, codes: Tensor, grid: Grid, outer: Tensor) -> Quantized:
        """A row's scale takes its largest weight to the end of int8."""
        weight = super().stored(codes, grid, outer)
        if weight.scales.shape[-1] == 1:
            return weight
        groups = self.grouped(codes)
        above = groups.amax(-1).float() - weight.zeros
        below = weight.zeros - groups.amin(-1).float()
        reach = torch.maximum(above, below).clamp_(min=1)
        row_scales = (reach * weight.scales).amax(-1, keepdim=True) / INT8_LARGEST
        return replace(weight, scales=(weight.scales / row_scales).half(), row_scales=row_scales)
