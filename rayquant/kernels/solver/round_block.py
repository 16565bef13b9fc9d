"""The column solver's inner loop: a block of columns, on grids that are fixed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayquant.kernels.fast_path import Draws, FastPath
from rayquant.kernels.permute import take_rows
from rayquant.kernels.quantizers.base import Quantizer
from rayquant.kernels.quantizers.elements import Array, round_within_

# Columns that take the errors before them in one product.
_RUN = 16


def round_block(
    wanted: Tensor,
    target: Tensor,
    feedback: Tensor,
    groups: Tensor,
    scales: Tensor,
    zeros: Tensor,
    errors: Tensor,
    codes: Tensor,
    quantizer: Quantizer,
) -> None:
    """Fill `errors` and `codes` [B, columns, N]. `groups` [B, columns] picks from `scales` and `zeros` [B, G, N]."""
    scale = take_rows(scales, groups)
    zero = quantizer.zero_point if quantizer.scheme.symmetric else take_rows(zeros, groups)
    rounded = round_columns(wanted, target, feedback, scale, zero, quantizer)
    errors.copy_(rounded.errors)
    codes.copy_(quantizer.element.encode(rounded.levels, zero))


class RoundedColumns:
    """[B, columns, N] each."""

    def __init__(self, like: Tensor) -> None:
        self.values = torch.empty_like(like)
        """What was rounded, with the errors of the columns before."""
        self.levels = torch.empty_like(like)
        """`level - zero`."""
        self.errors = torch.empty_like(like)
        """Against the target."""


def round_columns(
    wanted: Tensor, target: Tensor, feedback: Tensor, scale: Tensor, zero: Tensor | float, quantizer: Quantizer
) -> RoundedColumns:
    """Round the columns of `wanted` [B, columns, N] in turn.

    Each error goes to the later columns through the lower triangle of `feedback`.
    """
    rounded = RoundedColumns(wanted)
    # Until a column is rounded, its place in `errors` holds what is wanted of it, which the unit diagonal passes on.
    shares = feedback.tril(-1)
    shares.diagonal(dim1=1, dim2=2).fill_(1)
    library: Any = np if wanted.is_cpu else torch
    shares, starting, errors = map(_for_loop, (shares, wanted, rounded.errors))
    by_column = (rounded.values, target, scale, *quantizer.bounds(zero), rounded.levels, rounded.errors)
    columns = zip(*(_columns(values, wanted.shape) for values in by_column), strict=True)
    for column, (value, goal, step, low, high, level, error) in enumerate(columns):
        if column % _RUN == 0:
            start = column
            run = slice(start, start + _RUN)
            library.add(starting[:, run], shares[:, run, :start] @ errors[:, :start], out=errors[:, run])
        recent = slice(start, column + 1)
        library.matmul(shares[:, column, None, recent], errors[:, recent], out=value)
        library.divide(value, step, out=level)
        round_within_(level, quantizer.element, low, high)
        library.multiply(level, step, out=error)
        library.subtract(goal, error, out=error)
    return rounded


def _for_loop(tensor: Tensor) -> Array:
    """NumPy's calls cost a third of torch's."""
    return tensor.numpy() if tensor.is_cpu else tensor


def _columns(values: Tensor | float, shape: torch.Size) -> Array:
    """[B, 1, N] for each column."""
    if not isinstance(values, Tensor):
        return [values] * shape[1]
    return _for_loop(values.expand(shape)).swapaxes(0, 1)[:, :, None]


def trial_block(draws: Draws, columns: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """`wanted`, `target` and `feedback` with few bits, so that sums are exact in whatever order they are taken."""
    target = draws.integers(-24, 24, 2, columns, rows) / 8
    wanted = target + draws.integers(-2, 3, 2, columns, rows) / 8
    is_linked = draws.integers(0, max(2, columns // 4), 2, columns, columns) == 0
    return wanted, target, draws.integers(-1, 2, 2, columns, columns) * is_linked


def _trials(draws: Draws, quantizer: Quantizer, columns: int, rows: int = 48) -> Iterator[tuple[Any, ...]]:
    wanted, target, feedback = trial_block(draws, columns, rows)
    groups = draws.integers(0, 3, 2, columns, dtype=torch.int64)
    # Powers of two, around the scale at which the grid just holds the values.
    middle = round(np.log2(3 / quantizer.reach[1]))
    scales = 2 ** draws.integers(middle - 1, middle + 2, 2, 3, rows)
    zeros = torch.full_like(scales, quantizer.zero_point)
    if not quantizer.scheme.symmetric:
        zeros = draws.integers(0, 1 << quantizer.scheme.bits, 2, 3, rows)
    codes = torch.zeros_like(wanted, dtype=torch.uint8)
    yield wanted, target, feedback, groups, scales, zeros, torch.zeros_like(wanted), codes, quantizer


ROUND_BLOCK = FastPath(round_block, "round_block:round_block", _trials)
