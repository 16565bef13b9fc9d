"""Round to nearest (RTN) on min-max grids, which needs no data."""

from torch import Tensor

from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.registry import quantizer_of
from rayquant.kernels.quantizers.scheme import Scheme


def round_to_nearest(weight: Tensor, scheme: Scheme, outer: Tensor | None = None) -> Quantized:
    """`weight` [..., N, K] may have any dtype. `outer` is as a problem's `shared_scales`."""
    quantizer = quantizer_of(scheme)
    outer = quantizer.prepare(weight) if outer is None else outer
    return quantizer.quantize(weight, quantizer.fit(quantizer.grouped(weight), outer), outer)
