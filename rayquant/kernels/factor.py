"""Damping and factorising Gram matrices [B, K, K]."""

from typing import NamedTuple

import torch
from torch import Tensor

from rayquant.kernels.columns import take_rows

_LEAST_RAISED_DAMPING = 0.01
_ATTEMPTS = 4


class Factor(NamedTuple):
    lower: Tensor
    """L, with L Lᵀ the damped matrix. The identity where no damping helped."""
    damping: list[float | None]
    """What each matrix needed, or None where no damping helped."""


def damping_diagonal(energy: Tensor, damping: Tensor | float) -> Tensor:
    """What to add to a Gram matrix whose diagonal is `energy` [B, K].

    It grows with each channel's own energy. A share of the mean would be set by a few outlier channels, and would not
    cover the rounding of their bf16 products. The rest keeps channels that the calibration data left idle in play.
    """
    floor = 0.5 * energy.median(-1, keepdim=True).values + 1e-8 * energy.mean(-1, keepdim=True) + 1e-20
    return damping * (energy + floor)


def permuted(gram: Tensor, order: Tensor) -> Tensor:
    return take_rows(gram, order).gather(2, order[:, None].expand_as(gram))


def factorise(gram: Tensor, damping: Tensor) -> Factor:
    """Cholesky factors under `damping` [B], which rises tenfold for each matrix until it has one."""
    lower, failed = _attempt(gram, damping)
    needed: list[float | None] = damping.tolist()
    for index in failed.nonzero().flatten().tolist():
        raised = damping[index, None]
        for _ in range(_ATTEMPTS):
            raised = (10 * raised).clamp(min=_LEAST_RAISED_DAMPING)
            retried, failed_again = _attempt(gram[index, None], raised)
            if not failed_again:
                lower[index], needed[index] = retried[0], raised.item()
                break
        else:
            lower[index], needed[index] = torch.eye(gram.shape[-1], device=gram.device), None
    return Factor(lower, needed)


def _attempt(gram: Tensor, damping: Tensor) -> tuple[Tensor, Tensor]:
    damped = gram.clone()
    diagonal = damped.diagonal(dim1=1, dim2=2)
    diagonal += damping_diagonal(diagonal, damping[:, None])
    # The transpose is the same matrix, already in the column-major order that LAPACK works in.
    lower, info = torch.linalg.cholesky_ex(damped.mT)
    return lower, (info != 0) | ~lower.diagonal(dim1=1, dim2=2).isfinite().all(-1)
