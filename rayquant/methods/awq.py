"""AWQ (Lin et al., 2023), with every candidate scored from the Gram matrix instead of by running the data again."""

from functools import partial

import torch
from torch import Tensor

from rayquant.kernels.products import fast_dtype
from rayquant.kernels.quantizers.integer import (
    Grid,
    covering_grid,
    grouped,
    round_to_grid,
    rounding_error,
    search_grid,
    stack_grids,
)
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.problem import Problem, Solution, Tie
from rayquant.methods.sampling import spread_rows

RATIOS = 20
CLIP_SHRINKS = tuple(1 - step / 20 for step in range(10))
# All candidates are screened on a few rows, and the best few compared on many.
_SCREENING_ROWS, _FINAL_ROWS, _FINALISTS = 48, 384, 4
# Keeps an idle channel's scale, and with it the folded norm, within what float16 holds.
_MAX_SCALE = 100.0


def channel_scales(problem: Problem, tie: Tie) -> Tensor:
    statistics = problem.statistics
    assert statistics.magnitude is not None
    matrices = zip(problem.weight, statistics.gram, tie(statistics.magnitude), strict=True)
    return torch.stack([_best_scales(*matrix, tie, problem.scheme, problem.weight_term) for matrix in matrices])


def solve(problem: Problem) -> Solution:
    """Clip each group by the share that gives the least error in its own part of the output."""
    scheme, grids = problem.scheme, []
    for weight, gram in zip(problem.weight, problem.statistics.gram, strict=True):
        width = scheme.group_width(len(gram))
        blocks = gram.view(-1, width, len(gram) // width, width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        loss = partial(_block_loss, blocks.to(fast_dtype(gram.device)).contiguous())
        grid = covering_grid(grouped(weight, scheme), scheme)
        # Softmax amplifies errors in queries and keys in a way that their own output error does not show.
        rows = slice(None) if problem.feeds_softmax is None else ~problem.feeds_softmax
        if problem.clip and len(clipped := weight[rows]):
            grid.scale[rows], grid.zero[rows] = search_grid(clipped, scheme, CLIP_SHRINKS, loss)
        grids.append(grid)
    return Solution(round_to_grid(problem.weight, stack_grids(grids), scheme), [""] * len(grids))


def candidate_scales(weight: Tensor, magnitude: Tensor, tie: Tie, scheme: Scheme) -> Tensor:
    """[2 * RATIOS, K]: `x_mean^r`, of which the first is no scaling, and then `x_mean^r / w_mean^(1 - r)`."""
    groups = grouped(weight.abs(), scheme)
    weight_mean = tie((groups / groups.amax(-1, keepdim=True).clamp(min=1e-30)).flatten(-2).mean(0))
    ratios = torch.arange(RATIOS, device=weight.device)[:, None] / RATIOS
    plain = _relative(magnitude) ** ratios
    candidates = torch.cat([plain, plain / _relative(weight_mean) ** (1 - ratios)])
    centre = (candidates.amax(-1, keepdim=True) * candidates.amin(-1, keepdim=True)).sqrt()
    return (candidates / centre).clamp(1 / _MAX_SCALE, _MAX_SCALE)


def output_errors(weight: Tensor, gram: Tensor, candidates: Tensor, scheme: Scheme) -> Tensor:
    """tr(ΔW H ΔWᵀ) for plain rounding under each of the scales `candidates` [C, K]."""
    groups = grouped(weight * candidates[:, None], scheme)
    grid: Grid = covering_grid(groups, scheme)
    errors = rounding_error(groups, grid, scheme).flatten(-2).div_(candidates[:, None])
    return errors.mul_(errors.to(gram.dtype) @ gram).sum((1, 2))


def _best_scales(
    weight: Tensor, gram: Tensor, magnitude: Tensor, tie: Tie, scheme: Scheme, weight_term: bool
) -> Tensor:
    gram = gram.to(fast_dtype(gram.device))
    candidates = candidate_scales(weight, magnitude, tie, scheme)[: None if weight_term else RATIOS]
    screened = output_errors(spread_rows(weight, _SCREENING_ROWS), gram, candidates, scheme)
    finalists = torch.cat([candidates[:1], candidates[screened.argsort(stable=True)[:_FINALISTS]]])
    return finalists[output_errors(spread_rows(weight, _FINAL_ROWS), gram, finalists, scheme).argmin()]


def _relative(values: Tensor) -> Tensor:
    """Over their mean, with a floor, so that a channel that is always zero gets a finite scale."""
    return (values / values.mean().clamp(min=1e-30)).clamp(min=1e-3)


def _block_loss(blocks: Tensor, error: Tensor) -> Tensor:
    by_group = error.to(blocks.dtype).transpose(0, 1)
    return torch.bmm(by_group, blocks).mul_(by_group).sum(-1, dtype=torch.float32).T
