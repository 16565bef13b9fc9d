"""The column solver's inner loop."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayquant.kernels.fast_path import Draws, FastPath
from rayquant.kernels.quantizers.scheme import Scheme

BlockRounder = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Scheme], tuple[Tensor, Tensor]]
_RUN = 16


def rounder_for(device: torch.device) -> BlockRounder:
    """Each width of a block is a kernel of its own."""
    return lambda wanted, *others: ROUND_BLOCK.on(device, wanted.shape[1])(wanted, *others)


def round_block(
    wanted: Tensor, target: Tensor, feedback: Tensor, scale: Tensor, zero: Tensor, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    """Round the columns of `wanted` [B, columns, N] in turn. Returns `code - zero`, and the errors against `target`.

    Each error goes to the later columns through the lower triangle of `feedback`, so `wanted` ends as what was rounded.
    """
    levels, error = torch.empty_like(wanted), torch.empty_like(wanted)
    shares = feedback.tril(-1)
    shares.diagonal(dim1=1, dim2=2).fill_(1)
    bounds = (-zero).expand_as(wanted), (scheme.top - zero).expand_as(wanted)
    tensors = shares, wanted, target, scale.expand_as(wanted), *bounds, levels, error
    if wanted.is_cpu:  # NumPy's calls cost a third of torch's
        _round_in_turn(np, *map(Tensor.numpy, tensors))
    else:
        _round_in_turn(torch, *tensors)
    return levels, error


def _round_in_turn(library: Any, shares: Any, *arrays: Any) -> None:
    """A column's row of `errors` holds what is wanted of it until it is rounded, and `shares` has a unit diagonal."""
    wanted, errors, nearest = arrays[0], arrays[-1], np.rint if library is np else torch.round
    columns = zip(*(array.swapaxes(0, 1)[:, :, None] for array in arrays), strict=True)
    for column, (value, target, scale, low, high, level, error) in enumerate(columns):
        if column % _RUN == 0:
            start, run = column, slice(column, column + _RUN)
            library.add(wanted[:, run], shares[:, run, :start] @ errors[:, :start], out=errors[:, run])
        recent = slice(start, column + 1)
        library.matmul(shares[:, column, None, recent], errors[:, recent], out=value)
        nearest(library.divide(value, scale, out=level), out=level)
        library.minimum(library.maximum(level, low, out=level), high, out=level)
        library.subtract(target, library.multiply(level, scale, out=error), out=error)


def _trials(draws: Draws, columns: int, rows: int = 48) -> Iterator[tuple[Any, ...]]:
    """On multiples of 1/8, for which every sum is exact, so that the order of summation does not matter."""
    target, scale = draws.integers(-24, 24, 2, columns, rows) / 8, 2 ** draws.integers(-2, 1, 2, columns, rows)
    zero = draws.integers(0, 16, 2, 1, rows).expand_as(scale)
    feedback = draws.integers(-1, 2, 2, columns, columns) * (draws.integers(0, 16, 2, columns, columns) == 0)
    yield target.clone(), target, feedback, scale, zero, Scheme(4, -1, False)


ROUND_BLOCK = FastPath(round_block, "round_block:round_block", _trials)
