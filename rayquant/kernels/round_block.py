"""The column solver's inner loop."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rayquant.kernels.fast_path import Draws, FastPath
from rayquant.kernels.scheme import Scheme

BlockRounder = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Scheme], tuple[Tensor, Tensor]]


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
    values, targets, rounded, errors = (tensor.unbind(1) for tensor in (wanted, target, levels, error))
    scales, neighbours = scale.expand_as(wanted).unbind(1), feedback.diagonal(-1, 1, 2)[..., None].unbind(1)
    if not scheme.symmetric:
        lows, highs = (bound.expand_as(wanted).unbind(1) for bound in (-zero, scheme.top - zero))
    for column, level in enumerate(rounded):
        torch.div(values[column], scales[column], out=level).round_()
        if scheme.symmetric:
            level.clamp_(-scheme.middle, scheme.middle - 1)
        else:
            level.clamp_(lows[column], highs[column])
        torch.addcmul(targets[column], level, scales[column], value=-1, out=errors[column])
        done = column + 1
        if done == len(values):
            break
        # Each finished run of 2^k columns updates the next 2^k: one product a column, most of them tiny.
        run = done & -done
        if run == 1:
            values[done].addcmul_(errors[column], neighbours[column])
        else:
            ahead, behind = slice(done, done + run), slice(done - run, done)
            wanted[:, ahead].add_(torch.bmm(feedback[:, ahead, behind], error[:, behind]))
    return levels, error


def _trials(draws: Draws, columns: int, rows: int = 48) -> Iterator[tuple[Any, ...]]:
    """On multiples of 1/8, for which every sum is exact, so that the order of summation does not matter."""
    target, scale = draws.integers(-24, 24, 2, columns, rows) / 8, 2 ** draws.integers(-2, 1, 2, columns, rows)
    zero = draws.integers(0, 16, 2, 1, rows).expand_as(scale)
    feedback = draws.integers(-1, 2, 2, columns, columns) * (draws.integers(0, 16, 2, columns, columns) == 0)
    yield target.clone(), target, feedback, scale, zero, Scheme(4, -1, False)


ROUND_BLOCK = FastPath(round_block, "round_block:round_block", _trials)
