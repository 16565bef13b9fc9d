"""Dealing a lane's tokens out to the expert groups."""

import math

from torch import Tensor

from rayquant.actors.messages import Lane, Outcome, Weights
from rayquant.actors.routed_rows import RoutedRows
from rayquant.actors.worker import LaneRun, Worker
from rayquant.models.experts import ExpertCall
from rayquant.models.layer_run import ShardRun

# Tokens' worth of the whole layer's statistics that each expert gets, so that a rarely chosen one degrades smoothly.
_PRIOR_TOKENS = 1024


def route(worker: Worker, weights: Weights, lane: Lane, source: Lane | None) -> Outcome[list[int]]:
    source_run = worker.lane_run(Weights(weights.layer), source) if source else None
    counts, rows = cut_rows(worker, weights.layer, lane, worker.lane_run(weights, lane), source_run)
    return Outcome(counts, tuple(rows))


def cut_rows(
    worker: Worker, layer: int, lane: Lane, run: LaneRun, source: LaneRun | None = None
) -> tuple[list[int], list[RoutedRows]]:
    """The tokens routed to each expert, and the rows of each group. Every shard gets its share of the cap."""
    groups, execution = worker.plan.expert_groups(layer), worker.plan.execution
    counts, rows = [], []
    for index, (number, shard) in enumerate(zip(lane.shards, run.shards, strict=True) if groups else ()):
        call, share = shard.expert_call(), execution.shards[number].tokens / execution.tokens
        extras = _source_columns(call, shard, source.shards[index]) if source else ()
        cap, unrouted = math.ceil(share * worker.recipe.max_expert_tokens), math.ceil(share * _PRIOR_TOKENS)
        counts.append([len(call.routed_to(expert)[0]) for group in groups for expert in group])
        rows.append([RoutedRows.cut(call, extras, group, cap, unrouted if source else 0) for group in groups])
    return list(map(sum, zip(*counts, strict=True))), list(map(RoutedRows.join, zip(*rows, strict=True)))


def _source_columns(call: ExpertCall, ours: ShardRun, source: ShardRun) -> list[Tensor]:
    experts = ours.layer.structure.experts
    assert experts
    columns = [source.expert_call().hidden]
    if experts.residual_gain:
        # Both without their routed experts, so a shared expert's error is part of what is lost.
        lost = source.output_rows().float() - ours.output_rows()
        weight = experts.residual_gain * call.gates.float().square().sum(-1, keepdim=True).clamp(min=1e-12)
        columns.append((lost / weight).to(call.hidden.dtype))
    return columns
