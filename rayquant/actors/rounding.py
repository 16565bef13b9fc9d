"""From float matrices to the tensors of the output format, and the report's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from rayquant.actors.messages import Outcome, Solved, layer_folder
from rayquant.actors.worker import Worker
from rayquant.errors import RayquantError
from rayquant.events import LinearRecord
from rayquant.formats.checkpoint import is_finite, torch_dtype
from rayquant.formats.registry import FORMATS
from rayquant.kernels.quantized import Quantized
from rayquant.methods.error import relative_error
from rayquant.methods.problem import Problem, Solution
from rayquant.methods.rtn import round_plainly
from rayquant.methods.statistics import Statistics


@dataclass(frozen=True)
class Matrix:
    """One matrix of a batch: the linears that it stacks, as module name and number of rows."""

    modules: Sequence[tuple[str, int]]
    tokens: int
    expert: int | None = None

    def row_ranges(self) -> list[tuple[str, slice]]:
        stops = accumulate(rows for _, rows in self.modules)
        return [(module, slice(stop - rows, stop)) for (module, rows), stop in zip(self.modules, stops, strict=True)]


class Rounded(NamedTuple):
    values: Tensor
    """As a loader will give them."""
    packed: Quantized | None
    """None with rounding switched off."""


@dataclass
class PartBuilder:
    """Collects what one task adds to a layer."""

    worker: Worker
    layer: int
    tensors: dict[str, Tensor] = field(default_factory=dict)
    records: list[LinearRecord] = field(default_factory=list)

    def add_rounded(
        self,
        matrices: Sequence[Matrix],
        weight: Tensor,
        statistics: Statistics | None,
        feeds_softmax: Tensor | None = None,
    ) -> Rounded:
        """Round `weight` [B, N, K] with the job's method."""
        worker = self.worker
        if worker.method.refit and statistics:
            weight = worker.method.refit(weight, statistics)
        solution = self._solve(matrices, weight, statistics, feeds_softmax) if worker.recipe.rounding else None
        values = solution.weight.dequantize(worker.model_dtype) if solution else weight.to(worker.model_dtype)
        gram, kept = (statistics.gram, statistics.tokens.tolist()) if statistics else (None, [0] * len(weight))
        errors = [relative_error(weight[:, rows], values[:, rows], gram) for _, rows in matrices[0].row_ranges()]
        for index, matrix in enumerate(matrices):
            for (module, rows), error in zip(matrix.row_ranges(), errors, strict=True):
                if solution:
                    self.add_packed(module, solution.weight[index, rows])
                else:
                    self.add_float(f"{module}.weight", values[index, rows])
                fallback = solution.fallbacks[index] if solution else ""
                self.records.append(
                    LinearRecord(self.layer, module, matrix.expert, error[index], matrix.tokens, kept[index], fallback)
                )
        return Rounded(values.to(worker.skeleton.dtype), solution.weight if solution else None)

    def add_packed(self, module: str, weight: Quantized) -> None:
        leaves = FORMATS[self.worker.recipe.format].encode(weight, self.worker.recipe.scheme)
        self.tensors |= {f"{module}.{leaf}": tensor for leaf, tensor in leaves.items()}

    def add_float(self, key: str, tensor: Tensor) -> None:
        """Replace a tensor of the source, in its dtype, or add one in the model's."""
        entry = self.worker.source.entries.get(key)
        self.tensors[key] = tensor.to(torch_dtype(entry) if entry else self.worker.model_dtype)
        if not is_finite(self.tensors[key]):
            raise RayquantError(f"{key} no longer fits {self.tensors[key].dtype} once it is rescaled.")

    def finish(self, name: str) -> Outcome[Solved]:
        part = self.worker.write(f"{layer_folder(self.layer)}/{name}", self.tensors)
        return Outcome(Solved(part, tuple(self.records)))

    def _solve(
        self, matrices: Sequence[Matrix], weight: Tensor, statistics: Statistics | None, feeds_softmax: Tensor | None
    ) -> Solution:
        recipe, solve = self.worker.recipe, self.worker.method.solve
        if solve is None or statistics is None:
            return Solution(round_plainly(weight, recipe.scheme), [""] * len(weight))
        solution = solve(Problem(weight, statistics, recipe.scheme, recipe.damping, feeds_softmax))
        for index, matrix in enumerate(matrices):
            if is_starved(self.worker, matrix):
                solution.weight.put(index, round_plainly(weight[index], recipe.scheme))
                solution.fallbacks[index] = f"plain rounding: {matrix.tokens} tokens, under {recipe.min_expert_tokens}"
        return solution


def is_starved(worker: Worker, matrix: Matrix) -> bool:
    """With both streams, an expert has the layer's pooled statistics to go by, however few its own tokens."""
    has_prior = worker.method.calibrates_on == "both"
    return matrix.expert is not None and not has_prior and matrix.tokens < worker.recipe.min_expert_tokens
