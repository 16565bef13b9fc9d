import torch
from torch import Tensor

from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.methods.sampling import spread_indices

_SAMPLED_ROWS = 64


def relative_error(weight: Tensor, rounded: Quantized | Tensor, gram: Tensor | None) -> Tensor:
    """‖X ΔWᵀ‖ / ‖X Wᵀ‖ for [N, K], on a sample of its rows. With no Gram matrix, ‖ΔW‖ / ‖W‖."""
    rows = spread_indices(len(weight), _SAMPLED_ROWS, weight.device)
    sample, wanted = rounded[rows], weight[rows].float()
    both = torch.cat([(sample.dequantize(torch.float32) if isinstance(sample, Quantized) else sample) - wanted, wanted])
    error, signal = (both * (both if gram is None else both @ gram)).view(2, -1).sum(1).clamp(min=0)
    return (error / signal.clamp(min=1e-30)).sqrt()
