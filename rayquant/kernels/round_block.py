"""The column solver's inner loop."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayquant.kernels.fast_path import Draws, FastPath
from rayquant.kernels.scheme import Scheme

BlockRounder = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Scheme], tuple[Tensor, Tensor]]
_RUN, _CPU_LANES = 32, 8192


def rounder_for(device: torch.device) -> BlockRounder:
    """Each width of a block is a kernel of its own."""
    return lambda wanted, *others: ROUND_BLOCK.on(device, wanted.shape[1])(wanted, *others)


def round_block(
    wanted: Tensor, target: Tensor, feedback: Tensor, scale: Tensor, zero: Tensor, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    """Round the columns of `wanted` [B, columns, N] in turn. Returns `code - zero`, and the errors against `target`.

    Each error goes to the later columns through the lower triangle of `feedback`, so `wanted` ends as what was rounded.
    """
    levels, error = torch.empty_like(wanted), wanted.clone()
    shares = feedback.tril(-1)
    shares.diagonal(dim1=1, dim2=2).fill_(1)
    bounds = (-zero).expand_as(wanted), (scheme.top - zero).expand_as(wanted)
    tensors = wanted, target, scale.expand_as(wanted), *bounds, levels, error
    # On a CPU, as much at a time as stays in its cache.
    batch, step = wanted.shape[0], max(1, _CPU_LANES // wanted.shape[2]) if wanted.is_cpu else len(wanted)
    for some in (slice(start, start + step) for start in range(0, batch, step)):
        for start in range(0, wanted.shape[1], _RUN):
            run = slice(start, start + _RUN)
            if start:
                error[some, run].baddbmm_(shares[some, run, :start], error[some, :start])
            _round_run(shares[some, run, run], *(tensor[some, run] for tensor in tensors))
    return levels, error


def _round_run(*tensors: Tensor) -> None:
    """`error` starts as what is wanted. On a CPU this runs in NumPy, whose calls cost a third of torch's."""
    library: Any = np if tensors[0].is_cpu else torch
    shares, *arrays = (tensor.numpy() if library is np else tensor for tensor in tensors)
    errors, nearest = arrays[-1], np.rint if library is np else torch.round
    columns = zip(*(array.swapaxes(0, 1)[:, :, None] for array in arrays), strict=True)
    for done, (value, target, scale, low, high, level, error) in enumerate(columns, start=1):
        library.matmul(shares[:, done - 1 : done, :done], errors[:, :done], out=value)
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
