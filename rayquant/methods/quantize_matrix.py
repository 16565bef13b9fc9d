"""From a batch of float matrices to quantized linears: refit, solve, fall back, correct, and measure the error."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.events import LEFT_FLOAT
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.registry import quantizer_of
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.base import Method, Problem, Solution
from rayquant.methods.eora import correction
from rayquant.methods.pieces import solve_pieces
from rayquant.methods.recipe import CalibrationMode, ModuleRecipe, Recipe
from rayquant.methods.registry import METHODS, mode_of
from rayquant.methods.rtn import round_to_nearest
from rayquant.methods.statistics import Statistics
from rayquant.methods.subsample import spread_indices

_ERROR_ROWS = 64


@dataclass(frozen=True)
class StackedLinears:
    """One matrix of a batch."""

    rows: dict[str, int]
    """Of each linear, by its module's name, from the top."""
    tokens: int
    """That reached it, before any cap."""
    expert: int | None = None

    def spans(self) -> dict[str, slice]:
        bounds = pairwise(accumulate(self.rows.values(), initial=0))
        return {module: slice(*span) for module, span in zip(self.rows, bounds, strict=True)}


@dataclass(frozen=True)
class SolvedLinear:
    """A linear's result, or that of some of its rows."""

    module: str
    weight: Quantized | Tensor
    """A float tensor where it stays unquantized."""
    scheme: Scheme
    expert: int | None
    tokens: int
    solved_tokens: int
    error: float
    fallback: str
    input_global_scale: Tensor | None = None
    """NVFP4's, for a linear that is no routed expert."""
    pieces: tuple[tuple[Quantized, Scheme], ...] = ()
    """What is stored of a linear whose recipe has pieces. `weight` is then the floats that they stand for."""

    def values(self, model_dtype: torch.dtype) -> Tensor:
        """What a loader will give."""
        return self.weight.dequantize(model_dtype) if isinstance(self.weight, Quantized) else self.weight


@dataclass(frozen=True)
class MatrixSolver:
    recipe: Recipe
    module_recipe: ModuleRecipe
    model_dtype: torch.dtype

    @property
    def method(self) -> Method:
        return METHODS[self.module_recipe.method]

    @property
    def scheme(self) -> Scheme:
        return self.module_recipe.scheme

    @property
    def shares_scales(self) -> bool:
        return self.recipe.rounding and quantizer_of(self.scheme).shares_outer_scales

    @property
    def has_input_scale(self) -> bool:
        return self.recipe.rounding and self.scheme.has_input_scale

    def with_scheme(self, scheme: Scheme) -> "MatrixSolver":
        return replace(self, module_recipe=replace(self.module_recipe, scheme=scheme))

    def problem(self, weight: Tensor, statistics: Statistics, feeds_softmax: Tensor | None = None) -> Problem:
        return Problem(
            weight,
            statistics,
            self.scheme,
            self.recipe.damping,
            feeds_softmax,
            clip=self.module_recipe.clip,
            weight_term=self.module_recipe.weight_term,
        )

    def quantize(
        self,
        matrices: Sequence[StackedLinears],
        weight: Tensor,
        statistics: Statistics | None,
        feeds_softmax: Tensor | None = None,
        shared_scales: Tensor | None = None,
    ) -> list[SolvedLinear]:
        """The linears of `weight` [B, N, K], matrix by matrix.

        `shared_scales` are these rows' outer scales, if those depend on rows that are not here.
        """
        target = weight
        if self.method.refit and statistics and statistics.has_drift:
            target = self.method.refit(weight, statistics, self.scheme)
        if self.module_recipe.pieces and self.recipe.rounding:
            return [self._in_pieces(matrices[0], target[0], statistics)]
        solution = None
        if self.recipe.rounding:
            solution = self._solve(matrices, target, statistics, feeds_softmax, shared_scales)
        solved_tokens = statistics.tokens.tolist() if statistics else [0] * len(weight)
        linears = []
        errors = []
        for index, matrix in enumerate(matrices):
            hessian = statistics.hessian[index] if statistics else None
            for module, rows in matrix.spans().items():
                wanted = target[index, rows]
                result: Quantized | Tensor
                if not solution:
                    result = wanted.to(self.model_dtype)
                    fallback = ""
                elif self._stays_unquantized(matrix):
                    wanted = weight[index, rows]
                    result = wanted.to(self.model_dtype)
                    fallback = f"{LEFT_FLOAT}: {self._shortfall(matrix)}"
                else:
                    result = self._with_adapter(solution.weight[index, rows], wanted, hessian)
                    fallback = solution.fallbacks[index]
                errors.append(relative_error(wanted, result, hessian))
                linears.append(
                    SolvedLinear(
                        module, result, self.scheme, matrix.expert, matrix.tokens, solved_tokens[index], 0.0, fallback
                    )
                )
        # All at once, since each look at an error waits for the device.
        measured = torch.stack(errors).tolist()
        return [replace(linear, error=error) for linear, error in zip(linears, measured, strict=True)]

    def copied(self, module: str, stored: Quantized, matrix: StackedLinears) -> SolvedLinear:
        """For a linear that keeps the source's bytes."""
        return SolvedLinear(module, stored, self.scheme, matrix.expert, matrix.tokens, 0, error=0.0, fallback="")

    def refuse_if_starved(self, matrix: StackedLinears) -> None:
        if self.recipe.starved_experts == "fail" and self._is_starved(matrix):
            raise RayquantError(
                f"expert {matrix.expert} is starved, with {self._shortfall(matrix)}; "
                "start anew with more varied data, a larger --calibration-top-k, or --starved-experts round."
            )

    def skips_solver(self, matrix: StackedLinears) -> bool:
        """In the paired mode an expert has the whole layer's Hessian to go by, however few its own tokens."""
        if mode_of(self.recipe) is CalibrationMode.PAIRED:
            return self._stays_unquantized(matrix)
        return self._is_starved(matrix)

    def _solve(
        self,
        matrices: Sequence[StackedLinears],
        weight: Tensor,
        statistics: Statistics | None,
        feeds_softmax: Tensor | None,
        outer: Tensor | None,
    ) -> Solution:
        if outer is None and self.shares_scales:
            linears = (weight[:, rows] for rows in matrices[0].spans().values())
            outer = torch.cat(quantizer_of(self.scheme).outer_scales(linears), 1)
        if self.method.solve is None:
            return Solution(round_to_nearest(weight, self.scheme, outer), [""] * len(weight))
        problem = self.problem(weight.float(), statistics or Statistics.data_free(weight), feeds_softmax)
        solution = self.method.solve(replace(problem, shared_scales=outer))
        for index, matrix in enumerate(matrices):
            if self.skips_solver(matrix):
                own_outer = None if outer is None else outer[index]
                solution.weight.put(index, round_to_nearest(weight[index], self.scheme, own_outer))
                solution.fallbacks[index] = f"plain rounding: {self._shortfall(matrix)}"
        return solution

    def _in_pieces(self, matrix: StackedLinears, weight: Tensor, statistics: Statistics | None) -> SolvedLinear:
        """For one whole linear [N, K]."""
        fallbacks = []

        def solve(piece: Tensor, own: Statistics | None, scheme: Scheme) -> Quantized:
            solution = self.with_scheme(scheme)._solve([matrix], piece[None], own, None, None)
            fallbacks.extend(solution.fallbacks)
            return solution.weight[0]

        [module] = matrix.rows
        pieces = self.module_recipe.pieces
        stored, values = solve_pieces(weight, statistics if self.method.solve else None, pieces, solve)
        return SolvedLinear(
            module,
            values.to(self.model_dtype),
            self.scheme,
            expert=None,
            tokens=matrix.tokens,
            solved_tokens=int(statistics.tokens) if statistics else 0,
            error=float(relative_error(weight, values, statistics.hessian[0] if statistics else None)),
            fallback=max(fallbacks, default=""),
            pieces=tuple(zip(stored, (piece.scheme for piece in pieces), strict=True)),
        )

    def _with_adapter(self, quantized: Quantized, wanted: Tensor, hessian: Tensor | None) -> Quantized:
        if not self.recipe.adapter_rank or hessian is None:
            return quantized
        error = wanted - quantized.dequantize(torch.float32)
        return replace(quantized, correction=correction(error, hessian, self.recipe.adapter_rank, self.model_dtype))

    def _stays_unquantized(self, matrix: StackedLinears) -> bool:
        return self.recipe.starved_experts == "float" and self._is_starved(matrix)

    def _is_starved(self, matrix: StackedLinears) -> bool:
        if matrix.expert is None or mode_of(self.recipe) is CalibrationMode.DATA_FREE:
            return False
        return matrix.tokens < self.recipe.min_expert_tokens

    def _shortfall(self, matrix: StackedLinears) -> str:
        return f"{matrix.tokens} tokens, under {self.recipe.min_expert_tokens}"


def relative_error(weight: Tensor, result: Quantized | Tensor, hessian: Tensor | None) -> Tensor:
    """‖X ΔWᵀ‖ / ‖X Wᵀ‖ for [N, K], on a sample of its rows. With no Hessian, ‖ΔW‖ / ‖W‖."""
    rows = spread_indices(len(weight), _ERROR_ROWS, weight.device)
    wanted = weight[rows].float()
    sample = result[rows]
    found = sample.dequantize(torch.float32) if isinstance(sample, Quantized) else sample
    both = torch.cat([found - wanted, wanted])
    weighted = both if hessian is None else both @ hessian
    error, signal = (both * weighted).view(2, -1).sum(1).clamp(min=0)
    return (error / signal.clamp(min=1e-30)).sqrt()
