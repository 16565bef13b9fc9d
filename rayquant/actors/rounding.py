"""From float matrices to the tensors of the output format, and the report's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rayquant.actors.messages import Outcome, Solved, layer_folder
from rayquant.actors.worker import Worker
from rayquant.blueprint import Treatment
from rayquant.errors import RayquantError
from rayquant.events import LEFT_FLOAT, LinearRecord
from rayquant.formats import adapter
from rayquant.formats.checkpoint import file_content, is_finite, torch_dtype
from rayquant.formats.registry import FORMATS
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.eora import correction
from rayquant.methods.error import relative_error
from rayquant.methods.problem import Problem, Solution
from rayquant.methods.registry import METHODS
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


class Piece(NamedTuple):
    """A linear's result, or some rows of it."""

    module: str
    weight: Quantized | Tensor
    scheme: Scheme


@dataclass
class PartBuilder:
    """Collects what one task adds to a layer, or with no `layer`, to the rest of the model."""

    worker: Worker
    layer: int | None
    pieces: dict[str, Piece] = field(default_factory=dict)
    floats: dict[str, Tensor] = field(default_factory=dict)
    records: list[LinearRecord] = field(default_factory=list)

    def add_rounded(
        self,
        matrices: Sequence[Matrix],
        weight: Tensor,
        statistics: Statistics | None,
        treatment: Treatment,
        feeds_softmax: Tensor | None = None,
    ) -> None:
        """Round `weight` [B, N, K]."""
        worker, given, errors, notes = self.worker, weight, [], []
        if (refit := METHODS[treatment.method].refit) and statistics:
            weight = refit(weight, statistics)
        solution = (
            self._solve(matrices, weight, statistics, treatment, feeds_softmax) if worker.recipe.rounding else None
        )
        for index, matrix in enumerate(matrices):
            gram, is_left = statistics.gram[index] if statistics else None, solution and stays_float(worker, matrix)
            fallback = solution.fallbacks[index] if solution else ""
            for module, rows in matrix.row_ranges():
                wanted = (given if is_left else weight)[index, rows]
                own: Quantized | Tensor
                if solution and not is_left:
                    own = self._corrected(solution.weight[index, rows], wanted, gram)
                else:
                    own = wanted.to(worker.model_dtype)
                self.add(Piece(module, own, treatment.scheme))
                errors.append(relative_error(wanted, own, gram))
                notes.append((index, module, f"{LEFT_FLOAT}: {_hunger(worker, matrix)}" if is_left else fallback))
        kept = statistics.tokens.tolist() if statistics else [0] * len(weight)
        layer = len(worker.plan.layers) if self.layer is None else self.layer
        self.records += [
            LinearRecord(layer, module, matrices[index].expert, error, matrices[index].tokens, kept[index], fallback)
            for (index, module, fallback), error in zip(notes, torch.stack(errors).tolist(), strict=True)
        ]

    def values(self, matrices: Sequence[Matrix]) -> Tensor:
        """[B, N, K]: what a loader will give for matrices that were added."""
        worker = self.worker
        weights = (self.pieces[module].weight for matrix in matrices for module, _ in matrix.modules)
        rows = [one.dequantize(worker.model_dtype) if isinstance(one, Quantized) else one for one in weights]
        return torch.cat(rows).unflatten(0, (len(matrices), -1)).to(worker.skeleton.dtype)

    def add(self, piece: Piece) -> None:
        self.pieces[piece.module] = piece

    def add_float(self, key: str, tensor: Tensor) -> None:
        """Replace a float tensor of the source, in its dtype. Any other gets the model's."""
        stored = self.worker.source.weights.get(key)
        dtype = torch_dtype(stored.values) if stored and stored.encoding == "plain" else self.worker.model_dtype
        is_input_major = self.layer is not None and key in self.worker.plan.names.layers[self.layer].input_major
        self.floats[key] = (tensor.T if is_input_major else tensor).to(dtype)
        if not is_finite(self.floats[key]):
            raise RayquantError(f"{key} no longer fits {dtype} once it is rescaled.")

    def finish(self, name: str) -> Outcome[Solved]:
        part = self.worker.write(f"{layer_folder(self.layer)}/{name}", self.content())
        return Outcome(Solved(part, tuple(self.records)))

    def content(self) -> Tensor:
        """The bytes of the part's file."""
        tensors, layout = dict[str, Tensor](), FORMATS[self.worker.recipe.format]
        for module, weight, scheme in self.pieces.values():
            if isinstance(weight, Quantized):
                leaves = layout.encode(weight, scheme)
                leaves.update(zip(adapter.LEAVES, weight.correction or (), strict=False))
                tensors |= {f"{module}.{leaf}": tensor for leaf, tensor in leaves.items()}
            else:
                self.add_float(f"{module}.weight", weight)
        return file_content(tensors | self.floats)

    def _corrected(self, packed: Quantized, wanted: Tensor, gram: Tensor | None) -> Quantized:
        if not (rank := self.worker.recipe.adapter_rank) or gram is None:
            return packed
        error = wanted - packed.dequantize(torch.float32)
        return replace(packed, correction=correction(error, gram, rank, self.worker.model_dtype))

    def _solve(
        self,
        matrices: Sequence[Matrix],
        weight: Tensor,
        statistics: Statistics | None,
        treatment: Treatment,
        feeds_softmax: Tensor | None,
    ) -> Solution:
        solve = METHODS[treatment.method].solve
        if solve is None or statistics is None:
            return Solution(round_plainly(weight, treatment.scheme), [""] * len(weight))
        solution = solve(problem_of(self.worker, treatment, weight, statistics, feeds_softmax))
        for index, matrix in enumerate(matrices):
            if gets_no_solver(self.worker, matrix):
                solution.weight.put(index, round_plainly(weight[index], treatment.scheme))
                solution.fallbacks[index] = f"plain rounding: {_hunger(self.worker, matrix)}"
        return solution


def problem_of(
    worker: Worker, treatment: Treatment, weight: Tensor, statistics: Statistics, feeds_softmax: Tensor | None = None
) -> Problem:
    switches = treatment.clip, treatment.weight_term
    return Problem(weight, statistics, treatment.scheme, worker.recipe.damping, feeds_softmax, *switches)


def check_is_fed(worker: Worker, matrix: Matrix) -> None:
    if worker.recipe.starved_experts == "fail" and _is_starved(worker, matrix):
        raise RayquantError(
            f"expert {matrix.expert} is starved, with {_hunger(worker, matrix)}; "
            "start anew with more varied data, a larger --calibration-top-k, or --starved-experts round."
        )


def stays_float(worker: Worker, matrix: Matrix) -> bool:
    return worker.recipe.starved_experts == "float" and _is_starved(worker, matrix)


def gets_no_solver(worker: Worker, matrix: Matrix) -> bool:
    """With both streams, an expert has the layer's pooled statistics to go by, however few its own tokens."""
    return stays_float(worker, matrix) or (worker.method.calibrates_on != "both" and _is_starved(worker, matrix))


def _is_starved(worker: Worker, matrix: Matrix) -> bool:
    is_counted = matrix.expert is not None and worker.method.calibrates_on != "nothing"
    return is_counted and matrix.tokens < worker.recipe.min_expert_tokens


def _hunger(worker: Worker, matrix: Matrix) -> str:
    return f"{matrix.tokens} tokens, under {worker.recipe.min_expert_tokens}"
