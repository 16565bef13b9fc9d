"""What a running task has at hand."""

import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from rayquant.events import LinearRecord
from rayquant.job_plan import Plan
from rayquant.kernels.backend import Backend
from rayquant.kernels.transfer import CopyStream
from rayquant.methods.quantize_matrix import MatrixSolver, SolvedLinear
from rayquant.methods.recipe import ModuleRecipe, Recipe
from rayquant.models.hf.config import Config
from rayquant.models.hf.meta_model import MetaModel
from rayquant.tasks.activation_store import ActivationStore
from rayquant.tasks.device_cache import DeviceCache
from rayquant.tasks.passes import Passes
from rayquant.tasks.reading import TensorReader
from rayquant.tasks.stored import OutputKey, Stored
from rayquant.tasks.task import Assignment, Call
from rayquant.tasks.weight_store import WeightStore


class Output(NamedTuple):
    key: OutputKey
    make: Callable[[], object]
    keep_on_device: bool


@dataclass(frozen=True)
class TaskContext:
    """All but `call` and what follows it is the worker's, and outlives the task."""

    assignment: Assignment
    config: Config
    backend: Backend
    meta_model: MetaModel
    reader: TensorReader
    weights: WeightStore
    store: ActivationStore
    passes: Passes
    cache: DeviceCache
    copies: CopyStream | None
    """An accelerator's."""
    prefetched: dict[object, Future[Any]]
    """What one task has begun to upload there for the next."""
    variants: dict[Hashable, tuple[MetaModel, WeightStore, Passes]]
    """Those that have been opened, of the models that `eval` follows."""
    node: str
    call: Call
    outputs: list[Output] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)

    @property
    def plan(self) -> Plan:
        return self.assignment.plan

    @property
    def recipe(self) -> Recipe:
        assert self.plan.recipe, "an evaluation has no recipe"
        return self.plan.recipe

    @property
    def device(self) -> torch.device:
        return self.backend.device

    def shard_weights(self, numbers: range) -> list[float]:
        return [self.plan.execution.shards[number].weight for number in numbers]

    def solver(self, module_recipe: ModuleRecipe) -> MatrixSolver:
        return MatrixSolver(self.recipe, module_recipe, self.weights.model_dtype)

    def put[Value](self, value: Value, keep_on_device: bool = False) -> Stored[Value]:
        """It is stored once the task has returned, and may not be changed before."""
        return self.put_later(lambda: value, keep_on_device)

    def put_later[Value](self, make: Callable[[], Value], keep_on_device: bool = False) -> Stored[Value]:
        """For outputs that would not fit in memory together. Each is made when the one before has been stored."""
        key = OutputKey(self.call.number, len(self.outputs))
        self.outputs.append(Output(key, make, keep_on_device))
        return Stored(key, self.call.actor, self.node)

    def records(self, layer: int, linears: list[SolvedLinear]) -> tuple[LinearRecord, ...]:
        """The report's rows, with equal shares of this task's time so far."""
        seconds = (time.perf_counter() - self.started) / max(1, len(linears))
        peak_bytes = self.backend.peak_bytes()
        return tuple(
            LinearRecord(
                layer=layer,
                module=linear.module,
                expert=linear.expert,
                error=linear.error,
                tokens=linear.tokens,
                kept_tokens=self._kept_tokens(linear),
                fallback=linear.fallback,
                seconds=seconds,
                peak_memory_bytes=peak_bytes,
                actor=self.call.actor,
                solved_tokens=linear.solved_tokens,
            )
            for linear in linears
        )

    def _kept_tokens(self, linear: SolvedLinear) -> int:
        if linear.expert is None or not linear.solved_tokens:
            return linear.solved_tokens
        return min(linear.tokens, self.recipe.max_expert_tokens)
