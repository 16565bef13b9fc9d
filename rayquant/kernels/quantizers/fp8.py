"""E4M3 weights."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from rayquant.kernels.quantizers.base import Quantizer
from rayquant.kernels.quantizers.elements import E4M3, power_of_two_above

# For what a refit or error feedback adds to a block's largest weight. It costs floats no precision.
_HEADROOM = 1.25
# transformers holds the scales in the model's dtype, which may be float16.
_SMALLEST_SCALE = 2.0**-24


class Fp8Quantizer(Quantizer):
    """A scale for each row."""

    element = E4M3
    # A larger scale costs floats no precision, and may suit a row's few largest weights better.
    factors = (1.0, 1.04, 1.08, 1.12)


class Fp8BlockQuantizer(Quantizer):
    """A scale for each square block, which is an outer scale since rows share it. The last rows' may be partial.

    Scales are powers of two, since on Blackwell the engines round the weights a second time to get such scales.
    """

    element = E4M3
    scale_range = (1.0, 1.0)
    scale_dtype = torch.float32
    shares_outer_scales = True
    has_fine_scales = False

    def outer_scales(self, linears: Iterable[Tensor]) -> list[Tensor]:
        return [self._block_scales(linear) for linear in linears]

    def _block_scales(self, linear: Tensor) -> Tensor:
        size = self.scheme.group_size
        rows = linear.shape[-2]
        row_peaks = pad(self.grouped(linear).abs().amax(-1).float(), (0, 0, 0, -rows % size))
        peaks = row_peaks.unflatten(-2, (-1, size)).amax(-2)
        scales = power_of_two_above(peaks * (_HEADROOM / E4M3.highest)).clamp_(min=_SMALLEST_SCALE)
        return scales.repeat_interleave(size, -2)[..., :rows, :]
