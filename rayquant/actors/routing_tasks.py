"""Dealing a lane's tokens out to the expert groups."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from torch import Tensor

from rayquant.actors.calibration_routing import Routing
from rayquant.actors.messages import Lane, Outcome, Weights
from rayquant.actors.routed_rows import RoutedRows
from rayquant.actors.worker import Worker
from rayquant.models.layer_run import ShardRun

# Tokens' worth of the whole layer's statistics that each expert gets, so that a rarely chosen one degrades smoothly.
PRIOR_TOKENS = 1024


@dataclass(frozen=True)
class Dealer:
    """Every shard gets its share of the cap on an expert's rows."""

    worker: Worker
    layer: int
    lane: Lane
    shards: Sequence[tuple[Routing, Sequence[Tensor]]]
    """Each one's routing, and further columns for its tokens."""

    def counts(self) -> list[int]:
        """The tokens that each expert could be calibrated on."""
        experts = chain.from_iterable(self.worker.plan.expert_groups(self.layer))
        return [sum(routing.count(expert) for routing, _ in self.shards) for expert in experts]

    def groups(self) -> Iterator[RoutedRows]:
        """One at a time, since together they hold every token several times."""
        for group in self.worker.plan.expert_groups(self.layer):
            caps = self._shares(self.worker.recipe.max_expert_tokens)
            yield RoutedRows.routed(((*shard, cap) for shard, cap in caps), group)

    def unrouted(self) -> RoutedRows:
        return RoutedRows.join([RoutedRows.unrouted(*shard, count) for shard, count in self._shares(PRIOR_TOKENS)])

    def _shares(self, tokens: int) -> Iterator[tuple[tuple[Routing, Sequence[Tensor]], int]]:
        execution = self.worker.plan.execution
        for number, shard in zip(self.lane.shards, self.shards, strict=True):
            yield shard, math.ceil(execution.shards[number].tokens / execution.tokens * tokens)


def route(worker: Worker, weights: Weights, lane: Lane, source: Lane | None) -> Outcome[list[int]]:
    """The payloads are each group's rows, and with `source`, before them the rows that all groups get."""
    ours, top_k = worker.passes.of(weights, lane), worker.recipe.calibration_top_k
    if source is None:
        dealer = Dealer(worker, weights.layer, lane, [(Routing.of(one.run, top_k), ()) for one in ours])
        return Outcome(dealer.counts(), dealer.groups())
    pairs = zip(ours, worker.passes.of(Weights(weights.layer), source, last_use=True), strict=True)
    shards = [(Routing.of(one.run, top_k), _source_columns(one.run, twin.run)) for one, twin in pairs]
    dealer = Dealer(worker, weights.layer, lane, shards)
    return Outcome(dealer.counts(), chain([dealer.unrouted()], dealer.groups()))


def _source_columns(ours: ShardRun, source: ShardRun) -> list[Tensor]:
    experts, call = ours.layer.structure.experts, ours.expert_call()
    assert experts
    columns = [source.expert_call().hidden]
    if experts.residual_gain:
        # Both without their routed experts, so a shared expert's error is part of what is lost.
        lost = source.output_rows().float() - ours.output_rows()
        weight = experts.residual_gain * call.gates.float().square().sum(-1, keepdim=True).clamp(min=1e-12)
        columns.append(lost.div_(weight).to(call.hidden.dtype))
    return columns
