from functools import cache

from rayquant.kernels.quantizers.base import Quantizer
from rayquant.kernels.quantizers.fp4 import Mxfp4Quantizer, Nvfp4Quantizer
from rayquant.kernels.quantizers.fp8 import Fp8BlockQuantizer, Fp8Quantizer
from rayquant.kernels.quantizers.integer import Int4Fp8Quantizer, IntegerQuantizer, QqqQuantizer
from rayquant.kernels.quantizers.scheme import Scheme

# By a scheme's `grid`.
QUANTIZERS: dict[str, type[Quantizer]] = {
    "integer": IntegerQuantizer,
    "qqq": QqqQuantizer,
    "int8": IntegerQuantizer,
    "int4-fp8": Int4Fp8Quantizer,
    "fp8": Fp8Quantizer,
    "fp8-block": Fp8BlockQuantizer,
    "nvfp4": Nvfp4Quantizer,
    "mxfp4": Mxfp4Quantizer,
}


@cache
def quantizer_of(scheme: Scheme) -> Quantizer:
    return QUANTIZERS[scheme.grid](scheme)
