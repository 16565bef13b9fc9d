"""GPTQ (Frantar et al., 2022) on fixed groups, strongest channel first.

With H = L Lᵀ, the output error of rounding errors E is ‖E L‖². Column j of E L involves only the columns from j on,
so rounding from the last column to the first can cancel each term in turn. That needs no inverse of H.
"""

import torch
from torch import Tensor

from rayquant.kernels.quantizers.integer import Grid, search_weighted_grids
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.kernels.solver.columns import ColumnSolver
from rayquant.kernels.solver.factor import as_feedback, damping_diagonal, factorise
from rayquant.methods.problem import Problem, Solution

# The coarser the grid, the more it pays to clip.
_SHRINKS = {
    2: (0.9, 0.75, 0.62, 0.52, 0.44, 0.36),
    3: (1.0, 0.9, 0.82, 0.74, 0.66),
    4: (1.0, 0.95, 0.9, 0.83),
    8: (1.0,),
}


def solve(problem: Problem) -> Solution:
    energy = problem.statistics.energy
    damping = torch.full_like(energy[:, :1], problem.damping)
    energy = energy + damping_diagonal(energy, damping)
    weakest_first = energy.argsort(dim=-1, stable=True)
    factor = factorise(problem.statistics.gram, damping, weakest_first)
    solver = ColumnSolver(problem.weight, weakest_first.flip(-1), problem.scheme)
    solver.use_grid(weighted_grid(problem.weight, energy, problem.scheme))
    solver.sweep(as_feedback(factor.lower.mT.flip(1, 2)))
    return Solution(solver.result(), factor.fallbacks)


def weighted_grid(weight: Tensor, energy: Tensor, scheme: Scheme) -> Grid:
    """Each group's grid, by its rounding error with every column weighted by its `energy` [B, K]."""
    return search_weighted_grids(weight, energy, scheme, _SHRINKS[scheme.bits])
