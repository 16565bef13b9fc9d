"""Tasks on the sites of a layer: observe an input, choose its channel scales, and round its linears."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from rayquant.actors.messages import Lane, Outcome, Solved, Stored, Weights
from rayquant.actors.rounding import Matrix, PartBuilder
from rayquant.actors.routing_tasks import cut_rows
from rayquant.actors.stream_tasks import layer_outputs
from rayquant.actors.worker import LaneRun, Worker
from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import is_finite
from rayquant.kernels.products import tree_sum
from rayquant.methods.problem import Problem
from rayquant.methods.sampling import spread_indices, spread_rows
from rayquant.methods.statistics import Statistics
from rayquant.models import folds
from rayquant.models.layer_run import ShardRun
from rayquant.models.structure import Site

_QUERY_OR_KEY = re.compile(r"(^|[._])w?(q|k|qk|qkv|query|key)(_|$)", re.IGNORECASE)
# The scales that all experts share are judged on this many rows of each of this many.
_SAMPLED_EXPERTS, _SAMPLED_EXPERT_ROWS = 8, 64


def observe(
    worker: Worker, weights: Weights, site: Site, scales: Stored[Tensor] | None, lane: Lane, source: Lane | None
) -> Outcome[None]:
    """The site's statistics behind the layer's committed parts, and with `source`, their drift from that stream's."""
    run = worker.lane_run(weights, lane)
    if source is None:
        return Outcome(None, (_statistics(run, site),))
    pairs = zip(run.shards, worker.lane_run(Weights(weights.layer), source).shards, strict=True)
    divisors = scales.get() if scales else None
    return Outcome(None, (tree_sum(_paired_statistics(site, *pair, divisors) for pair in pairs),))


def _paired_statistics(site: Site, ours: ShardRun, source: ShardRun, scales: Tensor | None) -> Statistics:
    inputs, source_inputs, lost = ours.input_of(site.tap), source.input_of(site.tap), None
    if scales is not None:
        source_inputs = source_inputs / scales
    if site.residual:
        lost = (source.input_of(site.residual.tap) - ours.input_of(site.residual.tap)) / site.residual.gain
    return Statistics.of(inputs, source_inputs, lost)


def survey(worker: Worker, layer: int, lane: Lane) -> Outcome[list[int]]:
    """One pass through the source's layer: its outputs, and each site's statistics.

    A method that needs nothing else also gets each expert group's rows. For another the pass is kept.
    """
    weights = Weights(layer)
    run = worker.lane_run(weights, lane)
    statistics = [_statistics(run, site) for site in worker.plan.layers[layer].sites]
    outputs = layer_outputs(worker, weights, run)
    if worker.method.calibrates_on == "both":
        return Outcome([], (outputs, *statistics))
    counts, rows = cut_rows(worker, layer, lane, run)
    worker.forget(weights, lane)
    return Outcome(counts, (outputs, *statistics, *rows))


def choose_scales(worker: Worker, layer: int, site: Site, sums: Sequence[Stored[Statistics]]) -> Outcome[None]:
    fold, search = site.fold, worker.method.channel_scales
    assert fold and search
    rows = [worker.source_tensor(layer, linear.key) for linear in site.linears]
    if experts := worker.plan.layers[layer].experts if site.feeds_experts else None:
        sampled = spread_indices(experts.count, _SAMPLED_EXPERTS, torch.device("cpu")).tolist()
        for group in worker.expert_groups(Weights(layer), [range(expert, expert + 1) for expert in sampled]):
            rows.append(spread_rows(group.first[0], _SAMPLED_EXPERT_ROWS))
        # A shared expert counts as much as all the routed ones together.
        rows = [spread_rows(matrix, _SAMPLED_EXPERTS * _SAMPLED_EXPERT_ROWS // 2) for matrix in rows]
    problem = Problem(torch.cat(rows).float()[None], _total(worker, sums), worker.recipe.scheme, worker.recipe.damping)
    scales = search(problem, partial(folds.tied, fold))[0]
    if fold.kind == "norm":
        scales = folds.realisable(fold, scales, worker.source_tensor(layer, fold.keys[0]), worker.model_dtype)
    return Outcome(None, (scales,))


def fold_floats(worker: Worker, layer: int, scales: Mapping[str, Stored[Tensor]]) -> Outcome[Solved]:
    """Write the norms, routers and biases that the folds change."""
    structure, keys = worker.plan.layers[layer], worker.plan.names.layers[layer].keys
    touched = {name for site in structure.sites for name in folds.touched_keys(site) if name in keys}
    builder, fetched = PartBuilder(worker, layer), _fetched(scales)
    for name in sorted(touched - {linear.key for linear in structure.linears}):
        builder.add_float(keys[name], folds.folded(name, worker.source_tensor(layer, name), structure, fetched))
    return builder.finish("folds")


def solve(
    worker: Worker, layer: int, site: Site, sums: Sequence[Stored[Statistics]], scales: Mapping[str, Stored[Tensor]]
) -> Outcome[Solved]:
    """Round the site's linears as one matrix, so that they share one factorisation, and refit its routers."""
    structure, names, fetched = worker.plan.layers[layer], worker.plan.names.layers[layer], _fetched(scales)
    builder, statistics = PartBuilder(worker, layer), _total(worker, sums) if sums else None
    if statistics and site.tap in fetched and worker.method.calibrates_on == "source":
        statistics = statistics.divided(fetched[site.tap])

    def folded(key: str) -> Tensor:
        return folds.folded(key, worker.source_tensor(layer, key), structure, fetched)

    if linears := site.linears:
        matrix = Matrix([(names.module(linear), linear.rows) for linear in linears], worker.plan.execution.tokens)
        weight = torch.cat([folded(linear.key) for linear in linears])
        feeds_softmax = torch.cat([torch.full([one.rows], bool(_QUERY_OR_KEY.search(one.name))) for one in linears])
        builder.add_rounded([matrix], weight[None], statistics, feeds_softmax.to(worker.device))
    if statistics and (refit := worker.method.refit):
        for key in site.routers:
            builder.add_float(names.keys[key], refit(folded(key)[None], statistics)[0])
    return builder.finish(site.tap)


def _statistics(run: LaneRun, site: Site) -> Statistics:
    return tree_sum(Statistics.of(shard.input_of(site.tap)) for shard in run.shards)


def _total(worker: Worker, sums: Sequence[Stored[Statistics]]) -> Statistics:
    total = tree_sum(part.get() for part in sums)
    if (seen := int(total.tokens)) != worker.plan.execution.tokens:
        raise RayquantError(f"{seen} of the {worker.plan.execution.tokens} calibration tokens arrived.")
    if not is_finite(total.energy):
        raise RayquantError("the inputs hold NaN or infinite values.")
    return total


def _fetched(scales: Mapping[str, Stored[Tensor]]) -> dict[str, Tensor]:
    return {tap: stored.get() for tap, stored in scales.items()}
