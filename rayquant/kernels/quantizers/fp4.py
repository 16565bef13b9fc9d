"""E2M1 weights."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from rayquant.kernels.quantizers.base import Grid, Quantizer
from rayquant.kernels.quantizers.elements import E2M1, E4M3, E8M0, power_of_two_above
from rayquant.kernels.quantizers.quantized import Quantized

MXFP4_REACH = 14 / 3
"""The nearest power of two to a group's largest magnitude over this takes that magnitude to between 3.5 and 7."""
# Room above the largest min-max scale, for the search and for what a refit or error feedback adds.
_HEADROOM = 1.75
# In equal ratios, as E4M3's values are, and close enough to meet each of those. A wider range gains nothing.
_NVFP4_SOLVER_FACTORS = tuple(0.8 * 2.25 ** (step / 11) for step in range(12))


class Nvfp4Quantizer(Quantizer):
    """An E4M3 scale for each 16 weights, under a global scale that fused linears share."""

    element = E2M1
    scale_type = E4M3
    # Marlin zeroes subnormal scales.
    scale_range = (E4M3.smallest_normal, E4M3.highest)
    scale_dtype = torch.float32
    # An octave, which holds eight scales. Upwards, a group's largest weight goes to 4 instead of 6.
    factors = (0.88, 0.96, 1.04, 1.13, 1.24, 1.36, 1.48, 1.6)
    shares_outer_scales = True
    has_fine_scales = False

    def solver_factors(self, count: int) -> tuple[float, ...]:
        return _NVFP4_SOLVER_FACTORS

    def outer_scales(self, linears: Iterable[Tensor]) -> list[Tensor]:
        shapes = []
        peaks = []
        for linear in linears:
            shapes.append((*linear.shape[:-1], 1))
            peaks.append(torch.maximum(linear.amax((-2, -1), keepdim=True), -linear.amin((-2, -1), keepdim=True)))
        scale = 1 / global_scale(_HEADROOM * torch.stack(peaks).amax(0).float())
        return [scale.expand(shape) for shape in shapes]

    def stored(self, codes: Tensor, grid: Grid, outer: Tensor) -> Quantized:
        return replace(super().stored(codes, grid, outer), global_scales=1 / outer)


class Mxfp4Quantizer(Quantizer):
    """A power of two for each 32 weights."""

    element = E2M1
    scale_type = E8M0
    scale_dtype = torch.float32
    reach = (MXFP4_REACH, MXFP4_REACH)
    # The two powers that can be best.
    factors = (0.75, 1.5)
    has_fine_scales = False

    def solver_factors(self, count: int) -> tuple[float, ...]:
        return self.factors


def global_scale(peak: Tensor) -> Tensor:
    """The largest power of two under which NVFP4 holds `peak`. Like compressed-tensors' own, it is a divisor.

    Every value is then exact in bfloat16, and ModelOpt's reciprocal is exact too.
    """
    return 1 / power_of_two_above(peak / (E2M1.highest * E4M3.highest))
