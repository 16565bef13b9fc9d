"""From float matrices to the tensors of the output format, and the report's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from rayquant.actors.messages import Outcome, Solved, layer_folder
from rayquant.actors.worker import Worker
from rayquant.errors import RayquantError
from rayquant.events import LinearRecord
from rayquant.formats.checkpoint import is_finite, torch_dtype
from rayquant.formats.registry import FORMATS
from rayquant.methods.error import relative_error
from rayquant.methods.problem import Problem, Solution
from rayquant.methods.rtn import round_plainly
from rayquant.methods.statistics import Statistics


@dataclass(frozen=True)
class Matrix:
    """One matrix of a batch: the linears that it stacks, as module name and number of rows."""

    modules: Sequence[tuple[str, int]]
    tokens: int = 0
    expert: int | None = None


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
    ) -> Tensor:
        """Round `weight` [B, N, K] with the job's method. Returns the weights as a loader will give them."""
        worker, recipe = self.worker, self.worker.recipe
        solution = self._solve(matrices, weight, statistics, feeds_softmax) if recipe.rounding else None
        stored = solution.weight.dequantize(worker.model_dtype) if solution else weight.to(worker.model_dtype)
        start = 0
        for position, (_, count) in enumerate(matrices[0].modules):
            rows, start = slice(start, start + count), start + count
            errors = relative_error(weight[:, rows], stored[:, rows], statistics.gram if statistics else None)
            for index, matrix in enumerate(matrices):
                module = matrix.modules[position][0]
                if solution:
                    leaves = FORMATS[recipe.format].encode(solution.weight[index, rows], recipe.scheme)
                else:
                    leaves = {"weight": stored[index, rows]}
                self.tensors |= {f"{module}.{leaf}": tensor for leaf, tensor in leaves.items()}
                kept = int(statistics.tokens[index]) if statistics else 0
                fallback = solution.fallbacks[index] if solution else ""
                self.records.append(
                    LinearRecord(self.layer, module, matrix.expert, errors[index], matrix.tokens, kept, fallback)
                )
        return stored.to(worker.skeleton.dtype)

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
    return matrix.expert is not None and matrix.tokens < worker.recipe.min_expert_tokens
