"""Plain rounding to the nearest code, which needs no data."""

from torch import Tensor

from rayquant.kernels.quantizers.integer import covering_grid, grouped, round_to_grid
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme


def round_plainly(weight: Tensor, scheme: Scheme) -> Quantized:
    """`weight` [..., N, K] may have any dtype."""
    return round_to_grid(weight, covering_grid(grouped(weight, scheme), scheme), scheme)
