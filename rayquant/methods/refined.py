"""The default method: refit each weight toward the source model's outputs, then round it with more care than GPTQ.

docs/methods.md has the reasons for each step.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import linear

from rayquant.kernels.products import loose_dtype
from rayquant.kernels.quantizers.base import Quantizer
from rayquant.kernels.quantizers.elements import INT8_LARGEST
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.kernels.quantizers.search import search_weighted_grids
from rayquant.kernels.solver.columns import ColumnSolver
from rayquant.kernels.solver.factor import as_feedback, damped, damping_diagonal, factorise
from rayquant.kernels.solver.triangular import divided, gains_by_blocks
from rayquant.kernels.solver.vectors import VectorSolver
from rayquant.methods.base import Problem, Solution, Tie
from rayquant.methods.massive_activations import clipped_, input_limit, limited, token_weights
from rayquant.methods.statistics import Statistics
from rayquant.methods.subsample import spread_rows

_LEAST_SHRINKAGE = 0.22
# With so much noise to cancel, a solve leans on correlations that hold only in the calibration text.
_LEAST_SHRINKAGE_FOR_FP4_INPUTS = 0.6
_MOST_SHRINKAGE = 2.0
# The refit is a regression on noisy targets, so it is held back more than the rounding is.
_RIDGE = 2.0
_LEAST_SCALE_TOKENS = 16384
_SCALE_TOKENS_PER_COLUMN = 8
_LONGEST_STRIDE = 15
# A group's step follows its largest weight. This norm is a smooth stand-in for that.
_RANGE_POWER = 8
_SCALE_ROWS = 4096
_SCALE_ITERATIONS = 12
_MAX_SCALE = 32.0


def scale_statistics(source_inputs: Tensor, all_tokens: int) -> Statistics:
    """Channel scales need only a sample of the tokens. An odd stride meets every position in rows of 2^k tokens."""
    wanted_tokens = max(_LEAST_SCALE_TOKENS, _SCALE_TOKENS_PER_COLUMN * source_inputs.shape[1])
    odd_stride = max(0, all_tokens // wanted_tokens - 1) | 1
    sample = Statistics.with_magnitude(limited(source_inputs[:: min(odd_stride, _LONGEST_STRIDE)]))
    return replace(sample, tokens=torch.full_like(sample.tokens, len(source_inputs)))


def paired_statistics(inputs: Tensor, source_inputs: Tensor, scales: Tensor | None) -> Statistics:
    """For a linear that is to give the source's outputs. Of the two, only `inputs` has the `scales` folded in."""
    return Statistics.of(inputs, source_inputs if scales is None else source_inputs / scales.to(inputs.dtype))


def residual_statistics(
    inputs: Tensor, source_inputs: Tensor, scales: Tensor | None, source_weight: Tensor, residual_error: Tensor
) -> Statistics:
    """For a linear that adds to the residual stream, and so is also to make up for that stream's error.

    The drift of its outputs has fewer rows than that of its inputs, and is all that a refit needs.
    """
    drift = source_inputs - inputs if scales is None else source_inputs.addcmul(inputs, -scales.to(inputs.dtype))
    error = linear(drift, source_weight).add_(clipped_(residual_error))
    weights = token_weights(source_inputs, input_limit(source_inputs))
    return Statistics.of(inputs * weights, error=error.mul_(weights))


def shrinkage(statistics: Statistics, scheme: Scheme | None = None) -> Tensor:
    """[B, 1]: how far to pull a Hessian toward its diagonal. The fewer tokens for each column, the further."""
    columns_per_token = statistics.hessian.shape[1] / statistics.tokens.clamp(min=1)[:, None]
    least = _LEAST_SHRINKAGE_FOR_FP4_INPUTS if scheme and scheme.has_fp4_activations else _LEAST_SHRINKAGE
    return (least + columns_per_token).clamp(max=_MOST_SHRINKAGE)


def refit(weight: Tensor, statistics: Statistics, scheme: Scheme | None = None) -> Tensor:
    """Ridge regression of the source's outputs on our inputs, pulled toward the weights as they are.

    `scheme` is None for weights that stay float.
    """
    factor = factorise(statistics.hessian, _RIDGE * shrinkage(statistics, scheme)).lower
    # In blocks, a GPU's solve runs on its tensor cores.
    in_blocks = not weight.is_cpu or gains_by_blocks(weight.device)
    return divided(_missing_correlation(weight, statistics), factor, in_blocks).add_(weight)


def channel_scales(problem: Problem, tie: Tie) -> Tensor:
    """A scale for every channel, from the fixed point of the expected error.

    With scales s, a group's is `Σ_rows ‖w s‖_p² · Σ_columns d / s²`, where d is the cost of an error in a column once
    the other columns have made up for what they can. Rounding the inputs adds `‖x / s‖_4² · ‖W s‖²` for
    each group of them.
    """
    scheme = problem.scheme
    power = _RANGE_POWER
    weight = spread_rows(problem.weight, _SCALE_ROWS)
    costs = _column_costs(problem.statistics, scheme)
    energy = problem.statistics.hessian_diag
    grouped = problem.quantizer.grouped
    unit = costs.mean(-1, keepdim=True)
    costs = grouped(costs / unit)
    energy = energy / unit
    magnitudes = grouped(weight.abs()).transpose(1, 2)
    peaks = magnitudes.amax(-1, keepdim=True).clamp(min=1e-30)
    # Relative to each row's peak and floored, so that the powers stay within float32.
    powers = (magnitudes / peaks).clamp_(min=1e-3).pow_(power).contiguous()
    largest = peaks.amax((1, 2), keepdim=True)
    sizes = (peaks / largest).square().clamp(min=1e-12)
    scales = torch.ones_like(costs)
    input_share = _input_error_share(scheme)
    column_sizes = input_share * (weight / largest[:, 0]).square_().sum(1) if input_share else None
    input_group_width = scheme.group_size if scheme.activations != "int8" else energy.shape[-1]
    for _ in range(_SCALE_ITERATIONS):
        norms = powers @ scales[..., None] ** power
        ranges = sizes * norms ** (2 / power)
        scaled_costs = costs / scales**2
        # The parts of the error's derivative that fall and that rise with each scale.
        falling = (scaled_costs * ranges.sum(2)).flatten(1)
        rising = (((ranges / norms).mT @ powers)[:, :, 0] * scales**power * scaled_costs.sum(-1, True)).flatten(1)
        scales = scales.flatten(1)
        if column_sizes is not None:
            tokens = (energy / scales**2).unflatten(-1, (-1, input_group_width))
            columns = (column_sizes * scales**2).view_as(tokens)
            peak = tokens.norm(dim=-1, keepdim=True).clamp(min=1e-20)
            falling += (tokens * (tokens / peak) * columns.sum(-1, keepdim=True)).flatten(1)
            rising += (peak * columns).flatten(1)
        balanced = scales * (tie(falling) / tie(rising)) ** (1 / (power + 2))
        scales = grouped(balanced.clamp(1 / _MAX_SCALE, _MAX_SCALE))
    return scales.flatten(1)


def solve(problem: Problem, grids: int = 8, sweeps: int = 1, damping: float | None = None) -> Solution:
    """GPTQ that tries several `grids` for each group as it goes, then `sweeps` of coordinate descent."""
    quantizer = problem.quantizer
    statistics = problem.statistics
    shares = shrinkage(statistics, problem.scheme)
    shares = shares if damping is None else shares.fill_(damping)
    energy = statistics.hessian_diag + damping_diagonal(statistics.hessian_diag, shares)
    weakest_first = _weakest_group_first(energy, quantizer)
    # Each of these matrices takes the place of the one before, since one may be a gigabyte.
    upper, fallbacks = factorise(statistics.hessian, shares, weakest_first)
    upper = upper.mT.flip(1, 2)
    outer = problem.outer_scales()
    kind = ColumnSolver if quantizer.vector_weights == 1 else VectorSolver
    solver = kind(problem.weight, outer, weakest_first.flip(-1), quantizer)
    factors = quantizer.solver_factors(grids)
    # Over a whole row, luck averages out, and one grid is as good as the best of several.
    if problem.scheme.group_size == -1 or len(factors) == 1:
        solver.use_grid(search_weighted_grids(problem.weight, outer, energy, quantizer))
        solver.sweep(as_feedback(upper))
    else:
        pivots = upper.diagonal(dim1=1, dim2=2).square()
        solver.sweep_choosing_grids(as_feedback(upper), pivots, factors)
    del upper
    feedback = as_feedback(damped(statistics.hessian, shares, solver.order))
    for _ in range(sweeps):
        solver.sweep(feedback, revisit=True)
    return Solution(solver.result(), fallbacks)


def _input_error_share(scheme: Scheme) -> float:
    """The ratio of the squared steps of the inputs' grid and the weights'. FP8's error depends on no channel scale."""
    if scheme.activations == "int8":
        return (scheme.middle / INT8_LARGEST) ** 2
    return 1.0 if scheme.has_fp4_activations else 0.0


def _missing_correlation(weight: Tensor, statistics: Statistics) -> Tensor:
    """[B, N, K]: what `weight` leaves missing from the source's outputs, times the inputs."""
    if statistics.input_drift is None:
        assert statistics.output_drift is not None
        return statistics.output_drift
    dtype = loose_dtype(weight.device)
    missing = (weight.to(dtype) @ statistics.input_drift.to(dtype)).float()
    return missing if statistics.output_drift is None else missing.add_(statistics.output_drift)


def _column_costs(statistics: Statistics, scheme: Scheme) -> Tensor:
    """[B, K]: the squared pivots of the Hessian."""
    order = statistics.hessian_diag.argsort(dim=-1, stable=True)
    factor = factorise(statistics.hessian, shrinkage(statistics, scheme), order).lower
    pivots = factor.diagonal(dim1=1, dim2=2).square()
    return torch.empty_like(pivots).scatter_(1, order, pivots)


def _weakest_group_first(energy: Tensor, quantizer: Quantizer) -> Tensor:
    """An order of the columns that keeps each group together."""
    groups = quantizer.grouped(energy)
    ranked = groups.mean(-1).argsort(dim=-1, stable=True)[..., None]
    within = groups.argsort(dim=-1, stable=True)
    if quantizer.vector_weights > 1:
        # A codeword's columns cannot change places. The solver runs through this order backwards.
        within = torch.arange(groups.shape[-1], device=energy.device).flip(0).expand_as(groups)
    return (within.take_along_dim(ranked, 1) + ranked * groups.shape[-1]).flatten(1)
