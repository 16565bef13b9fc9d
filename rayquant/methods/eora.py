"""EoRA (Liu et al., 2024): the low-rank correction that takes the most off a rounded linear's output error.

For the error D and the Hessian H, that is `U Uᵀ D`, where U holds the leading eigenvectors of `D H Dᵀ`. This form
needs no root or inverse of H, so it also suits experts that saw few tokens.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rayquant.kernels.quantizers.quantized import LowRank
from rayquant.kernels.solver.factor import damping_diagonal

# Rounding errors have a flat spectrum, so the iteration carries spare directions.
_SPARE_FACTOR = 3
_ITERATIONS = 6
# Without it the correction fits the calibration tokens, and gains less on others.
_DAMPING = 0.3


def correction(error: Tensor, gram: Tensor, rank: int, dtype: torch.dtype) -> LowRank:
    """For `error` [N, K], which is what the rounded weights lack. A rank beyond its own is filled with zeros."""
    diagonal = damping_diagonal(gram.diagonal(), _DAMPING)[:, None]

    def weighted(basis: Tensor) -> Tensor:
        columns = error.T @ basis
        return error @ (gram @ columns).addcmul_(diagonal, columns)

    shape = len(error), min(_SPARE_FACTOR * rank, *error.shape)
    basis = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(error.device)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(weighted(basis)).Q
    leading = torch.linalg.eigh(basis.double().T @ weighted(basis).double()).eigenvectors.flip(1)[:, :rank]
    up = (basis.double() @ leading).float()
    down = up.T @ error
    # Both halves get the same norm, so that neither falls below what float16 resolves.
    balance = down.norm(dim=1).sqrt().clamp(min=1e-15)
    missing = rank - len(down)
    return LowRank(
        pad(down / balance[:, None], (0, 0, 0, missing)).to(dtype), pad(up * balance, (0, missing)).to(dtype)
    )
