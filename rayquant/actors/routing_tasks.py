"""Storing a lane's inputs to the experts once, and gathering each expert group's rows from them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rayquant.actors.calibration_routing import Choices, Routing
from rayquant.actors.messages import Lane, LaneRows, Outcome, RoutedCounts, Selection, Stored, Weights
from rayquant.actors.routed_rows import RoutedRows
from rayquant.actors.worker import Worker
from rayquant.models.forward.partial import ShardRun, joined

# Tokens' worth of the whole layer's statistics that each expert gets, so that a rarely chosen one degrades smoothly.
PRIOR_TOKENS = 1024
_HOST = torch.device("cpu")


@dataclass
class ExpertInputs:
    """Collects what a lane's shards pass to the experts."""

    worker: Worker
    layer: int
    _choices: list[Choices] = field(default_factory=list)
    _matrices: list[list[Tensor]] = field(default_factory=list)

    def add(self, run: ShardRun, *further_matrices: Tensor) -> None:
        inputs = run.expert_call()
        self._choices.append(Choices.of(run, self.worker.recipe.calibration_top_k))
        self._matrices.append([inputs.hidden, *further_matrices])

    def unrouted(self, lane: Lane) -> RoutedRows:
        """The lane's share of the tokens that every expert gets."""
        execution = self.worker.plan.execution
        parts = []
        for number, choices, matrices in zip(lane.shards, self._choices, self._matrices, strict=True):
            count = math.ceil(execution.shards[number].tokens / execution.tokens * PRIOR_TOKENS)
            parts.append(RoutedRows.unrouted(matrices[:2], choices.gates, count))
        return RoutedRows.join(parts)

    def routing(self) -> Routing:
        experts = self.worker.plan.layers[self.layer].experts
        assert experts
        lends_all = (self.worker.recipe.calibration_top_k or 0) >= experts.count
        return Routing.of(self._choices, experts.count, lends_all)

    def take_matrices(self) -> list[Tensor]:
        """Joined one at a time, so that only one is ever held twice."""
        matrices = []
        while self._matrices[0]:
            matrices.append(joined([shard.pop(0) for shard in self._matrices]))
        return matrices


def route(worker: Worker, weights: Weights, lane: Lane, source: Lane | None) -> Outcome[RoutedCounts]:
    """The payloads are a `LaneRows`' two, and with `source`, before them the rows that all groups get."""
    inputs = ExpertInputs(worker, weights.layer)
    passes = worker.passes.of(weights, lane)
    if source is None:
        for one in passes:
            inputs.add(one.run)
    else:
        for one, twin in zip(passes, worker.passes.of(Weights(weights.layer), source, last_use=True), strict=True):
            inputs.add(one.run, *_source_matrices(one.run, twin.run))
    unrouted = [inputs.unrouted(lane)] if source else []
    routing = inputs.routing()
    return Outcome(routing.counts(), [*unrouted, routing, inputs.take_matrices()])


def gather_groups(worker: Worker, lane: LaneRows, selections: Sequence[Selection]) -> Outcome[None]:
    """Each group's rows of one lane, for where the groups' tasks cannot all read the whole lane."""
    routing, matrices = lane.routing.view(), lane.matrices.view()

    def groups() -> Iterator[RoutedRows]:
        for selection in selections:
            yield RoutedRows.gathered([(routing, matrices, selection)], _HOST)

    return Outcome(None, groups())


def rows_of_group(worker: Worker, lanes: Sequence[tuple[LaneRows, Selection] | Stored[RoutedRows]]) -> RoutedRows:
    """The same rows, whether `gather_groups` has gathered them or not."""
    if gathered := [lane.get() for lane in lanes if isinstance(lane, Stored)]:
        return RoutedRows.join(gathered)
    whole = [lane for lane in lanes if not isinstance(lane, Stored)]
    sources = [(rows.routing.view(), worker.shared.matrices(rows.matrices), selection) for rows, selection in whole]
    return RoutedRows.gathered(sources, worker.device)


def _source_matrices(ours: ShardRun, source: ShardRun) -> list[Tensor]:
    experts, call = ours.layer.structure.experts, ours.expert_call()
    assert experts
    matrices = [source.expert_call().hidden]
    if experts.residual_gain:
        # Both without their routed experts, so a shared expert's error is part of what is lost.
        lost = source.output_rows().float() - ours.output_rows()
        weight = experts.residual_gain * call.gates.float().square().sum(-1, keepdim=True).clamp(min=1e-12)
        matrices.append(lost.div_(weight).to(call.hidden.dtype))
    return matrices
