"""Tasks that store what the routed experts are calibrated on, with each token once, and the ways to read it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayquant.events import Stage
from rayquant.methods.moe import refined
from rayquant.methods.moe.rows import RoutedRows, TokenRows
from rayquant.methods.moe.tokens import RoutedCounts, RouterChoices, Routing, Selection, TokensByExpert
from rayquant.models.forward.experts import weights_inputs
from rayquant.models.forward.partial import ShardRun, joined
from rayquant.tasks.activation_store import ActivationStore
from rayquant.tasks.context import TaskContext
from rayquant.tasks.passes import ShardGroup
from rayquant.tasks.stored import Stored
from rayquant.tasks.task import Task
from rayquant.tasks.weight_store import QuantizedLayer, SourceLayer

_HOST = torch.device("cpu")


class RoutedTokens(NamedTuple):
    """Of a shard group."""

    counts: RoutedCounts
    routing: Stored[Routing]
    inputs: Stored[Tensor]


class ExpertTargets(NamedTuple):
    """What the paired mode adds to them."""

    source_inputs: Stored[Tensor]
    residual_error: Stored[Tensor] | None
    prior: Stored[TokensByExpert]


@dataclass
class RoutingCollector:
    context: TaskContext
    layer: int
    _choices: list[RouterChoices] = field(default_factory=list)
    _inputs: list[Tensor] = field(default_factory=list)

    def add(self, run: ShardRun, weight: float = 1.0) -> None:
        experts = run.layer.structure.experts
        assert experts
        call = run.expert_call()
        top_k = self.context.recipe.calibration_top_k or experts.top_k
        wider = run.expert_call_with(top_k).chosen if experts.top_k < top_k < experts.count else None
        self._choices.append(RouterChoices(call.chosen, call.gates.float() * _gate_factor(run, weight), wider))
        self._inputs.append(call.hidden)

    def put(self) -> RoutedTokens:
        context = self.context
        experts = context.plan.layers[self.layer].experts
        assert experts
        all_experts = (context.recipe.calibration_top_k or 0) >= experts.count
        routing = Routing.of(self._choices, experts.count, all_experts)
        return RoutedTokens(routing.counts(), context.put(routing), _put_joined(context, self._inputs))


@dataclass(frozen=True)
class RouteTokens(Task[RoutedTokens]):
    layer: QuantizedLayer
    inputs: ShardGroup

    @property
    def stage(self) -> Stage:
        return Stage("routing", self.layer.index)

    def run(self, context: TaskContext) -> RoutedTokens:
        collector = RoutingCollector(context, self.layer.index)
        passes = context.passes.resumable(self.layer, self.inputs)
        for one, weight in zip(passes, context.shard_weights(self.inputs.numbers), strict=True):
            collector.add(one.run, weight)
        return collector.put()


@dataclass(frozen=True)
class CollectTargets(Task[ExpertTargets]):
    """Apart from `RouteTokens`, so that the source's activations are freed before the experts' inputs are stored."""

    layer: QuantizedLayer
    inputs: ShardGroup
    source_inputs: ShardGroup

    @property
    def stage(self) -> Stage:
        return Stage("collecting targets", self.layer.index)

    def run(self, context: TaskContext) -> ExpertTargets:
        experts = context.plan.layers[self.layer.index].experts
        assert experts
        passes = context.passes.resumable(self.layer, self.inputs)
        source_passes = context.passes.final(SourceLayer(self.layer.index), self.source_inputs)
        gates = []
        source_inputs = []
        errors = []
        weights = context.shard_weights(self.inputs.numbers)
        for quantized, source, weight in zip(passes, source_passes, weights, strict=True):
            gates.append(quantized.run.expert_call().gates)
            source_inputs.append(source.run.expert_call().hidden)
            if experts.residual_gain:
                outputs = source.run.output_rows(), quantized.run.output_rows()
                gain = experts.residual_gain * _gate_factor(quantized.run, weight)
                error = refined.residual_error(*outputs, gates[-1], gain)
                errors.append(error.to(source_inputs[-1].dtype))
        execution = context.plan.execution
        weighted_tokens = [shard.weight * shard.tokens for shard in execution.shards]
        total = sum(weighted_tokens[: len(weighted_tokens) - execution.holds_out])
        shares = [weighted_tokens[number] / total for number in self.inputs.numbers]
        return ExpertTargets(
            _put_joined(context, source_inputs),
            _put_joined(context, errors) if errors else None,
            context.put(refined.prior_sample(gates, shares)),
        )


@dataclass(frozen=True)
class RowSource:
    """Some rows of a shard group, which are read where they lie."""

    routed: RoutedTokens
    targets: ExpertTargets | None
    sample: Selection | Stored[TokensByExpert]

    def handles(self) -> list[Stored[Any]]:
        return [self.routed.routing, self.routed.inputs, *filter(None, self.targets or ())]

    def open(self, store: ActivationStore, on_host: bool = False) -> RoutedRows:
        read = store.view if on_host else store.nearest
        rows = TokenRows(read(self.routed.inputs))
        if self.targets:
            error = self.targets.residual_error
            rows = TokenRows(rows.inputs, read(self.targets.source_inputs), read(error) if error else None)
        if isinstance(self.sample, Stored):
            return RoutedRows(rows, store.view(self.sample))
        return RoutedRows(rows, store.view(self.routed.routing).sample(self.sample))


ExpertRowSources = Sequence[RowSource | Stored[RoutedRows]]
"""For each shard group, where a task's rows lie, or the copy that `GatherRows` has made of them."""


def gather_rows(
    sources: ExpertRowSources, store: ActivationStore, device: torch.device, by_importance: bool = False
) -> RoutedRows:
    store.pull([stored for one in sources for stored in (one.handles() if isinstance(one, RowSource) else [one])])
    parts = [one.open(store) if isinstance(one, RowSource) else store.view(one) for one in sources]
    return RoutedRows.gathered(parts, device, by_importance)


@dataclass(frozen=True)
class GatherRows(Task[list[Stored[RoutedRows]]]):
    """Copies each expert group's rows out of one shard group, for where not every node can hold all the tokens."""

    layer: int
    sources: Sequence[RowSource]

    @property
    def stage(self) -> Stage:
        return Stage("gathering experts' rows", self.layer)

    def run(self, context: TaskContext) -> list[Stored[RoutedRows]]:
        def gather(source: RowSource) -> RoutedRows:
            return RoutedRows.gathered([source.open(context.store, on_host=True)], _HOST)

        return [context.put_later(partial(gather, source)) for source in self.sources]


def _gate_factor(run: ShardRun, weight: float) -> float:
    """A token's statistics grow with the square of its routing weight, unless that is applied before the experts."""
    module, structure = run.layer
    assert structure.experts
    return 1.0 if weights_inputs(module.get_submodule(structure.experts.module)) else math.sqrt(weight)


def _put_joined(context: TaskContext, shards: list[Tensor]) -> Stored[Tensor]:
    """Empties `shards`, so that only one kind of rows is ever held twice."""
    context.cache.trim(sum(shard.nbytes for shard in shards))
    stored = context.put(joined(shards), keep_on_device=True)
    shards.clear()
    return stored
