"""Scales for activations that are fixed at calibration, and so need room for text that was not seen.

Both kinds lead to floats, whose precision is the same throughout their range. So headroom is free until the small
values fall out of that range.
"""

import torch
from torch import Tensor

from rayquant.kernels.quantizers.elements import E4M3, power_of_two_above
from rayquant.kernels.quantizers.fp4 import global_scale

_LEAST_HEADROOM = 2.0
# E4M3's normal numbers span a factor of 28,672. Blocks of a two-hundredth of a typical peak then still get one.
_TYPICAL_PEAKS = 64.0


def input_global_scale(channel_peaks: Tensor) -> Tensor:
    """NVFP4's divisor [..., 1], from the largest magnitude that each channel has had, [..., K]."""
    largest = channel_peaks.amax(-1, keepdim=True)
    typical = channel_peaks.sort(-1).values[..., channel_peaks.shape[-1] // 2, None]
    return global_scale(torch.maximum(_LEAST_HEADROOM * largest, _TYPICAL_PEAKS * typical))


def cache_scale(peak: Tensor) -> Tensor:
    """What an FP8 cache's keys or values are multiplied by. It is a normal number in float16 too."""
    return power_of_two_above(_LEAST_HEADROOM * peak / E4M3.highest).clamp_(min=torch.finfo(torch.float16).tiny)


def channel_peaks(inputs: Tensor) -> Tensor:
    """float32 [K] for [tokens, K]."""
    if not len(inputs):
        return inputs.new_zeros(inputs.shape[1], dtype=torch.float32)
    return torch.maximum(inputs.amax(0), -inputs.amin(0)).float()
