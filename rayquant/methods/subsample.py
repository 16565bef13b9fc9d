import torch
from torch import Tensor

_GOLDEN_RATIO = 0.6180339887498949


def spread_indices(length: int, count: int, device: torch.device) -> Tensor:
    """Up to `count` ascending indices, one from each equal stretch.

    The place within the stretch varies, since a fixed stride would hit the same channel of every attention head.
    """
    if not 0 < count < length:
        return torch.arange(min(count, length), device=device)
    steps = torch.arange(count + 1, device=device)
    bounds = steps * length // count
    return bounds[:-1] + (steps[:-1].double() * _GOLDEN_RATIO % 1 * bounds.diff()).long()


def spread_rows(weight: Tensor, count: int) -> Tensor:
    """A sample of the rows of [..., N, K]."""
    return weight.index_select(-2, spread_indices(weight.shape[-2], count, weight.device))
