"""E4M3 weights."""

from rayquant.kernels.quantizers.base import Quantizer
from rayquant.kernels.quantizers.elements import E4M3


class Fp8Quantizer(Quantizer):
    """A scale for each row."""

    element = E4M3
    # A larger scale costs floats no precision, and may suit a row's few largest weights better.
    factors = (1.0, 1.04, 1.08, 1.12)
