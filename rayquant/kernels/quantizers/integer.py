"""Choosing each group's scale and zero point, and rounding to the nearest code."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.kernels.fast_path import Draws, FastPath
from rayquant.kernels.permute import row_chunks
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme

_SMALLEST_SCALE = 2.0**-24  # the least that float16 holds
_LARGEST_FP8 = 448.0


class Grid(NamedTuple):
    """Float32 scales and zero points, [..., N, G, 1], which broadcast against grouped weights."""

    scale: Tensor
    zero: Tensor


def grouped(weight: Tensor, scheme: Scheme) -> Tensor:
    """View [..., K] as [..., G, group width]."""
    return weight.unflatten(-1, (-1, scheme.group_width(weight.shape[-1])))


def storable(scale: Tensor, scheme: Scheme) -> Tensor:
    """The nearest positive scale that the checkpoint can hold."""
    return scale.clamp(min=_SMALLEST_SCALE).to(getattr(torch, scheme.scale_dtype)).float()


def covering_grid(groups: Tensor, scheme: Scheme, shrink: Tensor | float = 1.0) -> Grid:
    """The grid that spans `shrink` times each group's range, and always zero."""
    low, high = groups.amin(-1, keepdim=True).float().clamp_(max=0), groups.amax(-1, keepdim=True).float().clamp_(min=0)
    if scheme.fp8:
        scale = storable(torch.maximum(-low, high) / _LARGEST_FP8 * shrink, scheme)
        return Grid(scale, torch.zeros_like(scale))
    if scheme.symmetric:
        scale = storable(torch.maximum(-low / scheme.middle, high / (scheme.middle - 1)) * shrink, scheme)
        return Grid(scale, torch.full_like(scale, scheme.middle))
    scale = storable((high - low) / scheme.top * shrink, scheme)
    # Centred on the range, so that shrinking clips both ends alike.
    return Grid(scale, (scheme.top / 2 - (high + low) / 2 / scale).round_().clamp_(0, scheme.top))


def nearest_levels(groups: Tensor, grid: Grid, scheme: Scheme) -> Tensor:
    """The nearest `code - zero` to each weight, as floats."""
    levels = (groups / grid.scale).round_()
    if scheme.symmetric:
        return levels.clamp_(-scheme.middle, scheme.middle - 1)
    return levels.clamp_(min=-grid.zero).clamp_(max=scheme.top - grid.zero)


def rounding_error(groups: Tensor, grid: Grid, scheme: Scheme) -> Tensor:
    return nearest_levels(groups, grid, scheme).mul_(grid.scale).sub_(groups)


def candidate_grids(groups: Tensor, scheme: Scheme, shrinks: Sequence[float]) -> Grid:
    """A grid for each of `shrinks`, along a new first axis."""
    shrink = torch.tensor(shrinks, dtype=groups.dtype).to(groups.device, non_blocking=True)
    return covering_grid(groups, scheme, shrink.view(-1, *[1] * groups.ndim))


def search_grid(weight: Tensor, scheme: Scheme, shrinks: Sequence[float], loss: Callable[[Tensor], Tensor]) -> Grid:
    """For each group of [N, K], the best of several shrunken grids.

    `loss` maps rounding errors [rows, G, width], which it may overwrite, to [rows, G].
    """
    groups = grouped(weight, scheme)
    candidates = candidate_grids(groups, scheme, shrinks)
    losses = weight.new_empty(*groups.shape[:2], len(shrinks))
    for rows in row_chunks(groups):
        for index, (scale, zero) in enumerate(zip(*candidates, strict=True)):
            losses[rows, :, index] = loss(rounding_error(groups[rows], Grid(scale[rows], zero[rows]), scheme))
    best = losses.argmin(-1)[None, ..., None]
    return Grid(*(values.gather(0, best)[0] for values in candidates))


def search_weighted_grids(weight: Tensor, energy: Tensor, scheme: Scheme, shrinks: Sequence[float]) -> Grid:
    """`search_grid` for float32 [B, N, K], by squared rounding errors times their column's `energy` [B, K]."""
    return WEIGHTED_SEARCH.on(weight.device, scheme)(weight, energy, scheme, shrinks)


def stack_grids(grids: Sequence[Grid]) -> Grid:
    return Grid(*(torch.stack(values) for values in zip(*grids, strict=True)))


def with_codes(codes: Tensor, grid: Grid, scheme: Scheme) -> Quantized:
    scales = grid.scale[..., 0].to(getattr(torch, scheme.scale_dtype))
    if not scales.isfinite().all():
        raise RayquantError(f"the weights are too large for {scheme.scale_dtype} scales.")
    weight = Quantized(codes, scales, grid.zero[..., 0].to(torch.uint8))
    return weight.in_two_levels() if scheme.two_levels and scales.shape[-1] > 1 else weight


def round_to_grid(weight: Tensor, grid: Grid, scheme: Scheme) -> Quantized:
    if scheme.fp8:
        levels = (grouped(weight, scheme) / grid.scale).clamp_(-_LARGEST_FP8, _LARGEST_FP8)
        return with_codes(levels.flatten(-2).to(torch.float8_e4m3fn), grid, scheme)
    groups, scale, zero = (tensor.flatten(0, -3) for tensor in (grouped(weight, scheme), *grid))
    codes = torch.empty(groups.shape, dtype=torch.uint8, device=weight.device)
    for rows in row_chunks(groups):
        codes[rows] = nearest_levels(groups[rows].float(), Grid(scale[rows], zero[rows]), scheme).add_(zero[rows])
    return with_codes(codes.view(weight.shape), grid, scheme)


def _search_weighted_grids(weight: Tensor, energy: Tensor, scheme: Scheme, shrinks: Sequence[float]) -> Grid:
    losses = (partial(_weighted_loss, grouped(columns.sqrt(), scheme)) for columns in energy)
    return stack_grids([search_grid(one, scheme, shrinks, loss) for one, loss in zip(weight, losses, strict=True)])


def _weighted_loss(amplitude: Tensor, error: Tensor) -> Tensor:
    loss: Tensor = torch.linalg.vector_norm(error.mul_(amplitude), dim=-1)
    return loss


def _search_trials(draws: Draws, scheme: Scheme) -> Iterator[tuple[Any, ...]]:
    columns = 3 * scheme.group_width(48)
    yield draws.normal(2, 7, columns), draws.normal(2, columns).exp(), scheme, (0.9, 1.0, 0.8, 0.6)


WEIGHTED_SEARCH = FastPath(_search_weighted_grids, "grid_search:search_weighted_grids", _search_trials)
