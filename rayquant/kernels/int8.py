"""Activations as W4A8 kernels see them."""

from torch import Tensor

LARGEST = 127


def rounded_tokens(inputs: Tensor) -> Tensor:
    """Each token [..., K] on its own symmetric 8-bit grid. Gradients pass as if there were no rounding."""
    values = inputs.detach()
    steps = values.abs().amax(-1, keepdim=True).float().div_(LARGEST).clamp_(min=1e-30)
    rounded = (values / steps).round_().mul_(steps).to(inputs.dtype)
    return rounded + (inputs - values) if inputs.requires_grad else rounded
