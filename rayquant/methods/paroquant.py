"""ParoQuant (Liang et al., 2025): channel scales and pairwise rotations in front of the codes.

The paper trains them on activations. Here they minimise the error that the solver is expected to leave, which for
each group is the square of its steps times the pivots of its Hessian, and so needs no data beyond that matrix.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from rayquant.kernels.rotation import Rotation, times_blocks
from rayquant.kernels.solver.factor import damped, factorise
from rayquant.methods import refined
from rayquant.methods.base import Problem, Solution
from rayquant.methods.subsample import spread_rows

_STEPS = 40
_ROWS_PER_STEP = 256
_MOST_ROWS = 4096
_ANGLE_RATE = 0.12
_SCALE_RATE = 0.04
_MAX_SCALE = 32.0
# Covers the rounding of the rotated matrix, whose shrinkage is already in it.
_FINAL_DAMPING = 1e-3


def solve(problem: Problem) -> Solution:
    """The matrices of a batch share one rotation."""
    # Before the rotation, which spreads an outlier channel's energy over the diagonal of its whole group.
    gram = damped(problem.statistics.hessian, refined.shrinkage(problem.statistics, problem.scheme))
    rotation = _fit(problem, _group_costs(gram, problem.scheme.group_size))
    blocks = rotation.for_inputs()
    statistics = replace(problem.statistics, hessian=times_blocks(times_blocks(gram, blocks).mT, blocks))
    del gram
    turned = replace(problem, weight=times_blocks(problem.weight, rotation.for_weights()), statistics=statistics)
    solution = refined.solve(turned, damping=_FINAL_DAMPING)
    return replace(solution, weight=replace(solution.weight, rotation=rotation))


def _group_costs(gram: Tensor, width: int) -> Tensor:
    """[G, width, width]: what errors in a group cost once the groups that are rounded later have made up for them."""
    strength = gram.diagonal(dim1=1, dim2=2).unflatten(1, (-1, width)).mean(-1)
    ranked = strength.argsort(dim=-1, stable=True)
    order = (ranked[..., None] * width + torch.arange(width, device=gram.device)).flatten(1)
    lower = factorise(gram, torch.full_like(strength[:, :1], _FINAL_DAMPING), order).lower
    blocks = lower.unflatten(2, (-1, width)).unflatten(1, (-1, width)).diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
    blocks = blocks.take_along_dim(ranked.argsort(-1)[..., None, None], 1).double()
    costs = blocks @ blocks.mT
    return (costs / costs.diagonal(dim1=2, dim2=3).mean(-1)[..., None, None]).mean(0)


def _fit(problem: Problem, costs: Tensor) -> Rotation:
    """Adam on a few rows at a time. The groups do not interact, so their losses are summed as logarithms."""
    scheme = problem.scheme
    random = torch.Generator().manual_seed(0)
    rows = problem.quantizer.grouped(spread_rows(problem.weight.flatten(0, 1), _MOST_ROWS)).transpose(0, 1)
    rows = rows / rows.square().mean((1, 2), keepdim=True).sqrt().clamp(min=1e-30) + 1e-4
    pairs = _butterflies(scheme.rotations, len(rows), scheme.group_size, random).to(rows.device)
    # The best scales for rotations that mix a group completely, which is where the angles start.
    start = (rows.square().mean(1) / costs.diagonal(dim1=1, dim2=2)).log().float() / 4
    log_scales = (start - start.mean(-1, keepdim=True)).flatten().requires_grad_()
    angles = rows.new_full((len(pairs), pairs.shape[1] // 2), math.pi / 4, requires_grad=True)

    def current() -> Rotation:
        return Rotation(pairs, angles, log_scales.exp().clamp(1 / _MAX_SCALE, _MAX_SCALE), scheme.group_size)

    optimizer = torch.optim.Adam([{"params": [angles], "lr": _ANGLE_RATE}, {"params": [log_scales], "lr": _SCALE_RATE}])
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / _STEPS)
    for _ in range(_STEPS):
        sample = torch.randperm(rows.shape[1], generator=random)[:_ROWS_PER_STEP].to(rows.device)
        with torch.enable_grad():
            _expected_error(current(), rows[:, sample], costs).backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
    fitted = current()
    return replace(fitted, angles=angles.detach().half(), scales=fitted.scales.detach().half())


def _expected_error(rotation: Rotation, rows: Tensor, costs: Tensor) -> Tensor:
    turns = rotation.turns()
    scales = rotation.scales.view(-1, rotation.width, 1)
    # The 8-norm is a smooth stand-in for a group's largest weight.
    eighth_powers = (rows @ (turns / scales)).square().square().square()
    ranges = eighth_powers.sum(-1).add(1e-30).pow(0.25).sum(-1)
    blocks = (scales * turns).double()
    pivots = torch.linalg.cholesky_ex(blocks.mT @ costs @ blocks).L.diagonal(dim1=1, dim2=2).square().sum(-1)
    error: Tensor = (ranges.log() + pivots.log()).sum()
    return error


def _butterflies(rounds: int, groups: int, width: int, random: torch.Generator) -> Tensor:
    """Pairs under which log2(width) rounds connect every channel of a group with every other."""
    depth = width.bit_length() - 1
    pairs = []
    for index in range(rounds):
        if index % depth == 0:
            channels = torch.rand(groups, width, generator=random).argsort(-1)
        pairs.append(channels.unflatten(1, (-1, 2, 1 << index % depth)).mT.flatten())
    return torch.stack(pairs).to(torch.int16)
