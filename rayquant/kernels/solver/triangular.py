"""Cholesky factors of matrices [B, K, K], and solving with them.

On AMD's processors torch's LAPACK reaches as little as a sixth of the rate of its matrix products. So on x86 both are
done in blocks, which leaves nearly all the work to those.
"""

import torch
from torch import Tensor

from rayquant.kernels.products import loose_dtype, of_slices
from rayquant.kernels.tile_sizes import tile_sizes

# Blocks grow with the matrix, since each reads all that is done so far.
_BLOCK = 64
_COLUMNS_PER_STEP = 4096


def gains_by_blocks(device: torch.device) -> bool:
    """With AMX, LAPACK is quick, and float32 products may be taken in 16 bits."""
    return device.type == "cpu" and torch.cpu._is_avx2_supported() and not torch.cpu._is_amx_tile_supported()


def cholesky(matrices: Tensor, in_blocks: bool) -> tuple[Tensor, Tensor]:
    """The lower factors, in the memory of `matrices`, and which of these have none."""
    info = matrices.new_zeros(len(matrices), dtype=torch.int32)
    if not in_blocks:
        # One at a time, since cuSOLVER's batched routine is made for small matrices.
        for matrix, own_info in zip(matrices, info, strict=True):
            # The transpose is the same matrix, already in the column-major order that LAPACK works in.
            torch.linalg.cholesky_ex(matrix.mT, out=(matrix.mT, own_info))
    step = _BLOCK * (1 + matrices.shape[1] // _COLUMNS_PER_STEP)
    for start in range(0, matrices.shape[1], step) if in_blocks else ():
        done = slice(start)
        block = slice(start, start + step)
        rows = matrices[:, block, start:] - of_slices(matrices[:, done, block].mT, matrices[:, done, start:])
        corner, failed = torch.linalg.cholesky_ex(rows[..., :step])
        matrices[:, block, start:] = _inverse(corner) @ rows
        matrices[:, block, block] = corner.mT
        matrices[:, block, done] = 0
        info |= failed
    return matrices.mT, (info != 0) | ~matrices.diagonal(dim1=1, dim2=2).isfinite().all(-1)


def divided(rows: Tensor, lower: Tensor, in_blocks: bool) -> Tensor:
    """`rows` [B, N, K] times the inverse of L Lᵀ."""
    if not in_blocks:
        half = torch.linalg.solve_triangular(lower, rows.mT, upper=False)
        whole: Tensor = torch.linalg.solve_triangular(lower.mT, half, upper=True).mT
        return whole
    dtype = loose_dtype(rows.device)
    step = tile_sizes(rows.device.type).triangular_columns
    result = torch.empty_like(rows)
    loose = torch.empty_like(rows, dtype=dtype)
    factor = lower.to(dtype)
    blocks = [slice(start, start + step) for start in range(0, lower.shape[1], step)]
    inverses = [_inverse(lower[:, block, block]) for block in blocks]
    for block, inverse in zip(blocks, inverses, strict=True):
        done = slice(block.start)
        rest = rows[..., block] - of_slices(loose[..., done], factor[:, block, done].mT)
        result[..., block] = loose[..., block] = rest @ inverse.mT
    for block, inverse in zip(reversed(blocks), reversed(inverses), strict=True):
        done = slice(block.stop, None)
        rest = result[..., block] - of_slices(loose[..., done], factor[:, done, block])
        result[..., block] = loose[..., block] = rest @ inverse
    return result


def _inverse(lower: Tensor) -> Tensor:
    inverse: Tensor = torch.linalg.solve_triangular(lower, torch.eye(lower.shape[1], device=lower.device), upper=False)
    return inverse
