import torch
from torch import Tensor

from rayquant.kernels.products import fast_dtype
from rayquant.methods.sampling import spread_rows

_SAMPLED_ROWS = 64


def relative_error(weight: Tensor, rounded: Tensor, gram: Tensor | None) -> list[float]:
    """‖X ΔWᵀ‖ / ‖X Wᵀ‖ for each matrix of [B, N, K], on a sample of its rows. With no Gram matrix, ‖ΔW‖ / ‖W‖."""
    weight = spread_rows(weight, _SAMPLED_ROWS)
    both = torch.cat([spread_rows(rounded, _SAMPLED_ROWS) - weight, weight], 1)
    dtype = fast_dtype(weight.device)
    weighted = both if gram is None else both.to(dtype) @ gram.to(dtype)
    error, signal = (both * weighted).unflatten(1, (2, -1)).sum((2, 3)).clamp(min=0).T
    errors: list[float] = (error / signal.clamp(min=1e-30)).sqrt().tolist()
    return errors
