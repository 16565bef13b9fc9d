from functools import cache

from rayquant.kernels.quantizers.base import Quantizer
from rayquant.kernels.quantizers.fp8 import Fp8Quantizer
from rayquant.kernels.quantizers.integer import IntegerQuantizer, QqqQuantizer
from rayquant.kernels.quantizers.scheme import Scheme

# By a scheme's `grid`.
QUANTIZERS: dict[str, type[Quantizer]] = {
    "integer": IntegerQuantizer,
    "qqq": QqqQuantizer,
    "fp8": Fp8Quantizer,
}


@cache
def quantizer_of(scheme: Scheme) -> Quantizer:
    return QUANTIZERS[scheme.grid](scheme)
