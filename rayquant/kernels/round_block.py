"""The column solver's inner loop."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.kernels.scheme import Scheme

BlockRounder = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Scheme], tuple[Tensor, Tensor]]


@cache
def rounder_for(device: torch.device) -> BlockRounder:
    """The Triton kernel on a GPU, once it has given the same codes there as the torch loop."""
    if device.type != "cuda" or not find_spec("triton"):
        return round_block
    from rayquant.kernels import round_block_triton

    if not agrees_with_torch(round_block_triton.round_block, device):
        raise RayquantError("the Triton kernel gives wrong codes on this GPU; uninstall triton to do without it.")
    return round_block_triton.round_block


def agrees_with_torch(rounder: BlockRounder, device: torch.device, columns: int = 64, rows: int = 48) -> bool:
    """On multiples of 1/8, for which every sum is exact, so that the order of summation does not matter."""
    random = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, (2, *shape), generator=random).float().to(device)

    target, scale, zero = (
        integers(-24, 24, columns, rows) / 8,
        2 ** integers(-2, 1, columns, rows),
        integers(0, 16, 1, rows),
    )
    feedback = integers(-1, 2, columns, columns) * (integers(0, 16, columns, columns) == 0)
    results = []
    for candidate in (rounder, round_block):
        wanted = target.clone()
        results.append(
            (*candidate(wanted, target, feedback, scale, zero.expand_as(scale), Scheme(4, -1, False)), wanted)
        )
    return all(map(torch.equal, *results))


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
