"""The task that solves one group of routed experts. Their Hessians never leave it."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from rayquant.events import LinearRecord, Stage
from rayquant.methods.moe.hessians import ExpertObserver, SequentialObserver, SourceObserver
from rayquant.methods.moe.refined import PairedObserver
from rayquant.methods.moe.rows import RoutedRows
from rayquant.methods.moe.solve import ExpertProblem, copy_experts, solve_experts
from rayquant.methods.quantize_matrix import StackedLinears
from rayquant.methods.recipe import CalibrationMode
from rayquant.methods.registry import mode_of
from rayquant.methods.statistics import Statistics
from rayquant.models.forward.experts import ExpertGroup, weights_inputs
from rayquant.models.weights.key_mapping import projection_shapes
from rayquant.tasks.context import TaskContext
from rayquant.tasks.device_cache import CacheKey
from rayquant.tasks.observe import StripedStatistics
from rayquant.tasks.parts import PartBuilder
from rayquant.tasks.route import ExpertRowSources, RowSource, gather_rows
from rayquant.tasks.stored import Stored
from rayquant.tasks.task import Task
from rayquant.tasks.weight_store import SourceLayer


class Prior(NamedTuple):
    """What every expert of a layer gets in the paired mode."""

    statistics: StripedStatistics
    rows: ExpertRowSources


class SolvedGroup(NamedTuple):
    content: Stored[Tensor]
    """Of the part's file."""
    records: tuple[LinearRecord, ...]
    input_global_scales: list[float] | None
    """The largest that would do for these experts: for gate and up, and for down."""


@dataclass(frozen=True)
class SolveExperts(Task[SolvedGroup]):
    layer: int
    ids: range
    tokens: Sequence[int]
    """That reach each of them."""
    rows: ExpertRowSources
    held_out: ExpertRowSources
    input_scales: Stored[Tensor] | None
    prior: Prior | None
    working_bytes: int
    """That the plan allows for this task on the device."""

    role = "experts"

    @property
    def stage(self) -> Stage:
        return Stage(f"solving experts {self.ids[0]}-{self.ids[-1]}", self.layer, kind="solving experts")

    @property
    def cost(self) -> int:
        return sum(self.tokens)

    def run(self, context: TaskContext) -> SolvedGroup:
        experts = context.plan.layers[self.layer].experts
        module_recipe = context.plan.expert_recipe(self.layer)
        assert experts and module_recipe
        source = context.weights.experts(SourceLayer(self.layer), self.ids)
        routed = self._routed_rows(context)
        if isinstance(context.call.upcoming, SolveExperts):
            context.call.upcoming._prefetch(context)
        held_out = gather_rows(self.held_out, context.store, context.device) if self.held_out else None
        problem = ExpertProblem(
            source,
            gate_up=self._matrices(context, slice(-1)),
            down=self._matrices(context, slice(-1, None)),
            observer=self._observer(context, source, routed) if routed else None,
            folds_down=experts.folds,
            held_out=held_out,
        )
        solver = context.solver(module_recipe)
        if module_recipe.keeps_source:
            solved = copy_experts(problem, solver, context.weights.stored_experts(self.layer, self.ids))
        else:
            solved = solve_experts(problem, solver)
        builder = PartBuilder(context, self.layer)
        builder.add_linears(solved.linears)
        for module, bias in solved.biases.items():
            builder.add_float(f"{module}.bias", bias)
        content = context.put(builder.content())
        global_scales = None if solved.input_global_scales is None else solved.input_global_scales.tolist()
        return SolvedGroup(content, context.records(self.layer, solved.linears), global_scales)

    def _prefetch(self, context: TaskContext) -> None:
        """While the task before this one computes."""
        context.weights.expect_experts(SourceLayer(self.layer), self.ids)
        if context.copies and self.rows and context.cache.has_room(self.working_bytes // 2):
            upload = partial(self._gather, context)
            context.prefetched[self._rows_key] = context.copies.submit(upload)

    def _routed_rows(self, context: TaskContext) -> RoutedRows | None:
        prefetched: Future[RoutedRows] | None = context.prefetched.pop(self._rows_key, None)
        context.prefetched.clear()
        if not (prefetched and context.copies):
            context.cache.trim(self.working_bytes)
            return self._gather(context) if self.rows else None
        routed = prefetched.result()
        context.copies.hand_over(routed.tensors())
        context.cache.trim(self.working_bytes - sum(tensor.nbytes for tensor in routed.tensors()))
        return routed

    def _gather(self, context: TaskContext) -> RoutedRows:
        experts = context.plan.layers[self.layer].experts
        assert experts
        # The sample changes routing weights, which must then do no more than weigh a token.
        by_importance = not weights_inputs(context.meta_model.layers[self.layer].get_submodule(experts.module))
        return gather_rows(self.rows, context.store, context.device, by_importance)

    @property
    def _rows_key(self) -> object:
        """After a setback the same experts are solved from other stored values."""
        handles = [one.routed.inputs if isinstance(one, RowSource) else one for one in self.rows]
        return self.ids, *(stored.key for stored in handles)

    def _observer(self, context: TaskContext, source: ExpertGroup, routed: RoutedRows) -> ExpertObserver:
        scales = context.store.get(self.input_scales) if self.input_scales else None
        if self.prior:
            statistics, rows = _prior_on_device(context, self.prior)
            return PairedObserver(source, routed, scales, statistics, rows.of(0))
        if mode_of(context.recipe) is CalibrationMode.SOURCE_INPUTS:
            return SourceObserver(source, routed, scales)
        return SequentialObserver(source, routed, scales)

    def _matrices(self, context: TaskContext, projections: slice) -> list[StackedLinears]:
        experts = context.plan.layers[self.layer].experts
        names = context.plan.names.layers[self.layer].experts
        assert experts and names
        shapes = list(zip(names.projections, projection_shapes(experts), strict=True))[projections]
        return [
            StackedLinears({names.module(expert, name): rows for name, (rows, _) in shapes}, tokens, expert)
            for expert, tokens in zip(self.ids, self.tokens, strict=True)
        ]


def _prior_on_device(context: TaskContext, prior: Prior) -> tuple[Statistics, RoutedRows]:
    key = CacheKey("prior", prior.statistics.stripes[0].key)
    found: tuple[Statistics, RoutedRows] | None = context.cache.get(key)
    if found:
        return found
    statistics = prior.statistics.total(context)
    rows = gather_rows(prior.rows, context.store, context.device)
    # Uncounted, so that it is not the first to go: every group needs it.
    context.cache.add(key, (statistics, rows), [])
    return statistics, rows
