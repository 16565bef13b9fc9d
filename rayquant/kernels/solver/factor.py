"""Damping and factorising Hessians [B, K, K]."""

from typing import NamedTuple

import torch
from torch import Tensor

from rayquant.kernels.permute import permuted
from rayquant.kernels.solver.triangular import cholesky, gains_by_blocks

_LEAST_RAISED_DAMPING = 0.01
_ATTEMPTS = 4


class Factor(NamedTuple):
    lower: Tensor
    """L, with L Lᵀ the damped matrix. The identity where no damping helped."""
    fallbacks: list[str]
    """For each matrix, what it took beyond the damping that was asked for, or ''."""


def damping_diagonal(energy: Tensor, damping: Tensor | float) -> Tensor:
    """What to add to a Hessian whose diagonal is `energy` [B, K].

    It grows with each channel's own energy. A share of the mean would be set by a few outlier channels, and would not
    cover the rounding of their bf16 products. The rest keeps channels that the calibration data left idle in play.
    """
    floor = 0.5 * energy.median(-1, keepdim=True).values + 1e-8 * energy.mean(-1, keepdim=True) + 1e-20
    return damping * (energy + floor)


def damped(gram: Tensor, damping: Tensor, order: Tensor | None = None) -> Tensor:
    """A copy, under `damping` [B, 1], with its rows and columns in `order` [B, K]."""
    result = gram.clone() if order is None else permuted(gram, order)
    diagonal = result.diagonal(dim1=1, dim2=2)
    diagonal += damping_diagonal(diagonal, damping)
    return result


def factorise(gram: Tensor, damping: Tensor, order: Tensor | None = None) -> Factor:
    """Cholesky factors of the `damped` matrices. The damping rises tenfold for each until it has one."""
    lower, failed = _attempt(damped(gram, damping, order))
    fallbacks = [""] * len(gram)
    for index in failed.nonzero().flatten().tolist():
        raised = damping[index, None]
        for _ in range(_ATTEMPTS):
            raised = (10 * raised).clamp(min=_LEAST_RAISED_DAMPING)
            retried, failed_again = _attempt(
                damped(gram[index, None], raised, None if order is None else order[index, None])
            )
            if not failed_again:
                lower[index] = retried[0]
                fallbacks[index] = f"more damping: {raised.item():.2g}"
                break
        else:
            lower[index] = torch.eye(gram.shape[-1], device=gram.device)
            fallbacks[index] = "plain rounding: no damping gave a factorisation"
    return Factor(lower, fallbacks)


def as_feedback(matrix: Tensor) -> Tensor:
    """Divide each row by its diagonal entry, in place."""
    return matrix.div_(matrix.diagonal(dim1=1, dim2=2).clone()[..., None])


def _attempt(matrix: Tensor) -> tuple[Tensor, Tensor]:
    return cholesky(matrix, gains_by_blocks(matrix.device))
