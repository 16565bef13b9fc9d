"""Rearranging batches of matrices by the routes that torch runs fastest."""

import torch
from torch import Tensor


def take_rows(matrices: Tensor, rows: Tensor) -> Tensor:
    """`matrices[b, rows[b]]` for each b, as whole-row copies."""
    offsets = torch.arange(len(rows), device=rows.device)[:, None] * matrices.shape[1]
    return matrices.flatten(0, 1).index_select(0, (rows + offsets).flatten()).unflatten(0, rows.shape)


def permuted(gram: Tensor, order: Tensor) -> Tensor:
    """[B, K, K] with its rows and columns in `order` [B, K]."""
    return take_rows(gram, order).gather(2, order[:, None].expand_as(gram))


def transposed(matrices: Tensor) -> Tensor:
    if matrices.is_cuda or matrices.mT.is_contiguous():
        return matrices.mT.contiguous()
    # On a CPU only a single matrix is transposed in tiles that fit the cache.
    result = matrices.new_empty(matrices.mT.shape)
    for copy, matrix in zip(result, matrices, strict=True):
        copy.copy_(matrix.T)
    return result
