"""Tasks on routed experts: deal their rows out to the groups, and solve a group as one batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rayquant.actors.messages import Lane, Outcome, Solved, Stored, Weights
from rayquant.actors.rounding import Matrix, PartBuilder, is_starved
from rayquant.actors.routed_rows import RoutedRows
from rayquant.actors.worker import LaneRun, Worker
from rayquant.methods.problem import Problem
from rayquant.methods.statistics import Statistics
from rayquant.models.experts import ExpertGroup
from rayquant.models.naming import projection_shapes


def route(worker: Worker, weights: Weights, lane: Lane) -> Outcome[list[int]]:
    counts, rows = cut_rows(worker, weights.layer, lane, worker.lane_run(weights, lane))
    return Outcome(counts, tuple(rows))


def cut_rows(worker: Worker, layer: int, lane: Lane, run: LaneRun) -> tuple[list[int], list[RoutedRows]]:
    """The tokens routed to each expert, and the rows of each group. Every shard gets its share of the cap."""
    groups, execution = worker.plan.expert_groups(layer), worker.plan.execution
    calls = [shard.expert_call() for shard in run.shards] if groups else []
    cap = worker.recipe.max_expert_tokens
    shares = [math.ceil(cap * execution.shards[number].tokens / execution.tokens) for number in lane.shards]
    counts = [sum(len(call.routed_to(expert)[0]) for call in calls) for group in groups for expert in group]
    return counts, [
        RoutedRows.join([RoutedRows.cut(call, group, share) for call, share in zip(calls, shares, strict=True)])
        for group in groups
    ]


def solve_group(
    worker: Worker,
    layer: int,
    ids: range,
    counts: Sequence[int],
    lanes: Sequence[Stored[RoutedRows]],
    input_scales: Stored[Tensor] | None,
) -> Outcome[Solved]:
    """Gate and up together, then down. `counts` holds the tokens routed to each of the layer's experts."""
    source = next(worker.expert_groups(Weights(layer), [ids]))
    group, builder = source.float(), PartBuilder(worker, layer)
    firsts, downs = _matrices(worker, layer, ids, counts)
    first_statistics = down_statistics = None
    if lanes:
        rows = RoutedRows.join([lane.get() for lane in lanes])
        first_statistics = _statistics(rows, ids, lambda _, inputs: inputs)
    if first_statistics and worker.method.calibrates_on == "source":
        group, down_statistics = _with_down_scales(
            worker, layer, group, _statistics(rows, ids, source.activations), downs
        )
    if first_statistics and input_scales:
        scales = input_scales.get()
        group, first_statistics = replace(group, first=group.first * scales), first_statistics.divided(scales)
    rounded = replace(group, first=builder.add_rounded(firsts, group.first, first_statistics))
    if worker.method.calibrates_on == "quantized":
        down_statistics = _statistics(rows, ids, rounded.activations)
    builder.add_rounded(downs, group.down, down_statistics)
    for matrices, biases in ((firsts, group.first_bias), (downs, group.down_bias)):
        for matrix, bias in zip(matrices, biases, strict=True) if biases is not None else ():
            for (module, _), part in zip(matrix.modules, bias.chunk(len(matrix.modules)), strict=True):
                builder.add_float(f"{module}.bias", part)
    return builder.finish(f"experts-{ids.start:04d}")


def _matrices(worker: Worker, layer: int, ids: range, counts: Sequence[int]) -> tuple[list[Matrix], list[Matrix]]:
    experts, names = worker.plan.layers[layer].experts, worker.plan.names.layers[layer].experts
    assert experts and names
    shapes = list(zip(names.projections, projection_shapes(experts), strict=True))
    firsts, downs = (
        [Matrix([(names.module(e, name), rows) for name, (rows, _) in projections], counts[e], e) for e in ids]
        for projections in (shapes[:-1], shapes[-1:])
    )
    return firsts, downs


def _statistics(rows: RoutedRows, ids: range, features: Callable[[int, Tensor], Tensor]) -> Statistics:
    """A token counts by its routing weight, which is what its error is multiplied by."""
    routed = (rows.of(expert) for expert in ids)
    return Statistics.stack(
        [Statistics.of(features(i, inputs).mul_(gates)) for i, (inputs, gates) in enumerate(routed)]
    )


def _with_down_scales(
    worker: Worker, layer: int, group: ExpertGroup, statistics: Statistics, downs: Sequence[Matrix]
) -> tuple[ExpertGroup, Statistics]:
    experts, search = worker.plan.layers[layer].experts, worker.method.channel_scales
    if not (experts and experts.folds and search):
        return group, statistics
    scales = search(Problem(group.down, statistics, worker.recipe.scheme, worker.recipe.damping), lambda values: values)
    scales[torch.tensor([is_starved(worker, matrix) for matrix in downs])] = 1
    return group.with_down_scales(scales), statistics.divided(scales)
