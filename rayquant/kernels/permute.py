"""Rearranging batches of matrices by the routes that torch runs fastest."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rayquant.kernels.tile_sizes import tile_sizes

# So that a large matrix needs no second copy.
_STRIPE_ROWS = 2048


def row_chunks(values: Tensor) -> Iterator[slice]:
    """For work that passes over the same values several times: on a CPU, pieces that stay in its cache."""
    rows = max(1, tile_sizes(values.device.type).chunk_elements // values.shape[1:].numel())
    return (slice(start, start + rows) for start in range(0, len(values), rows))


def take_rows(matrices: Tensor, rows: Tensor) -> Tensor:
    """`matrices[b, rows[b]]` for each b, as whole-row copies."""
    offsets = torch.arange(len(rows), device=rows.device)[:, None] * matrices.shape[1]
    return matrices.flatten(0, 1).index_select(0, (rows + offsets).flatten()).unflatten(0, rows.shape)


def permuted(hessian: Tensor, order: Tensor) -> Tensor:
    """[B, K, K] with its rows and columns in `order` [B, K]."""
    result = torch.empty_like(hessian)
    for start in range(0, order.shape[1], _STRIPE_ROWS):
        stripe = take_rows(hessian, order[:, start : start + _STRIPE_ROWS])
        torch.gather(stripe, 2, order[:, None].expand_as(stripe), out=result[:, start : start + _STRIPE_ROWS])
    return result


def transposed(matrices: Tensor) -> Tensor:
    if not matrices.is_cpu or matrices.mT.is_contiguous():
        return matrices.mT.contiguous()
    # On a CPU only a single matrix is transposed in tiles that fit the cache.
    result = matrices.new_empty(matrices.mT.shape)
    for copy, matrix in zip(result, matrices, strict=True):
        copy.copy_(matrix.T)
    return result
