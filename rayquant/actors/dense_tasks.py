"""Tasks on the sites of a layer: choose channel scales, round the linears tile by tile, and refit the routers."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from rayquant.actors.messages import Outcome, Solved, Stored, Striped, Weights
from rayquant.actors.rounding import Matrix, PartBuilder, Piece, problem_of
from rayquant.actors.statistics_tasks import checked
from rayquant.actors.worker import Worker
from rayquant.blueprint import Tile
from rayquant.events import LinearRecord
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.methods.registry import METHODS
from rayquant.methods.sampling import spread_indices, spread_rows
from rayquant.methods.statistics import Statistics
from rayquant.models import folds
from rayquant.models.forward.partial import joined
from rayquant.models.structure import Site

Scales = Mapping[str, Stored[Tensor]]

# The scales that all experts share are judged on this many rows of each of this many.
_SAMPLED_EXPERTS, _SAMPLED_EXPERT_ROWS = 8, 64


def choose_scales(worker: Worker, layer: int, site: Site, total: Striped[Statistics]) -> Outcome[None]:
    structure = worker.plan.layers[layer]
    treatment = worker.recipe.treatments[layer][structure.lead_of(site)]
    fold, search = site.fold, METHODS[treatment.method].channel_scales
    assert fold and search
    rows = [worker.source_tensor(layer, linear.key) for linear in site.linears]
    if experts := structure.experts if site.feeds_experts else None:
        sampled = spread_indices(experts.count, _SAMPLED_EXPERTS, torch.device("cpu")).tolist()
        for group in worker.expert_groups(Weights(layer), [range(expert, expert + 1) for expert in sampled]):
            rows.append(spread_rows(group.first[0], _SAMPLED_EXPERT_ROWS))
        # A shared expert counts as much as all the routed ones together.
        rows = [spread_rows(matrix, _SAMPLED_EXPERTS * _SAMPLED_EXPERT_ROWS // 2) for matrix in rows]
    problem = problem_of(worker, treatment, torch.cat(rows).float()[None], checked(worker, total))
    scales = search(problem, partial(folds.tied, fold))[0]
    if fold.kind == "norm":
        scales = folds.realisable(fold, scales, worker.source_tensor(layer, fold.keys[0]), worker.model_dtype)
    else:
        scales = scales.to(worker.skeleton.dtype).float()  # so that activations can be rescaled in their own dtype
    return Outcome(None, (scales,))


def fold_floats(worker: Worker, layer: int, scales: Scales) -> Outcome[Solved]:
    """Write the norms, routers, biases and float linears that the folds change."""
    structure, keys = worker.plan.layers[layer], worker.plan.names.layers[layer].keys
    touched = {name for site in structure.sites for name in folds.touched_keys(site) if name in keys}
    builder, fetched = PartBuilder(worker, layer), _fetched(scales)
    for name in sorted(touched - {linear.key for linear in structure.linears}):
        builder.add_float(keys[name], _folded(worker, layer, name, fetched))
    return builder.finish("folds")


def solve_tile(
    worker: Worker, layer: int, site: Site, tile: Tile, total: Striped[Statistics] | None, scales: Scales
) -> Outcome[list[LinearRecord]]:
    """Round the tile's rows as one matrix, so that they share one factorisation."""
    names, fetched = worker.plan.names.layers[layer], _fetched(scales)
    builder, statistics = PartBuilder(worker, layer), checked(worker, total) if total else None
    if statistics and site.tap in fetched and worker.method.calibrates_on == "source":
        statistics = statistics.divided(fetched[site.tap])
    if statistics and site.residual:
        statistics = statistics.for_rows(tile.spans[0][1])
    matrix = Matrix([(names.module(linear), len(rows)) for linear, rows in tile.spans], worker.plan.execution.tokens)
    worker.read_layers_ahead(layer)
    # Plain rounding takes the weights in their own dtype.
    spans = [_folded(worker, layer, one.key, fetched)[rows.start : rows.stop] for one, rows in tile.spans]
    weight = joined(spans).float() if statistics else joined(spans)
    softmax = torch.cat([torch.full([len(rows)], one.feeds_softmax) for one, rows in tile.spans])
    builder.add_rounded([matrix], weight[None], statistics, tile.treatment, softmax.to(worker.device))
    return Outcome(builder.records, (list(builder.pieces.values()),))


def join_tiles(worker: Worker, layer: int, site: Site, tiles: Sequence[Stored[list[Piece]]]) -> Outcome[Solved]:
    builder = PartBuilder(worker, layer)
    for _, members in groupby((piece for tile in tiles for piece in tile.get()), key=lambda piece: piece.module):
        pieces = list(members)
        join = Quantized.joined if worker.recipe.rounding else torch.cat
        builder.add(pieces[0]._replace(weight=join([piece.weight for piece in pieces])))  # type: ignore[misc]
    return builder.finish(site.tap)


def refit_routers(
    worker: Worker, layer: int, site: Site, total: Striped[Statistics], scales: Scales
) -> Outcome[Solved]:
    builder, fetched, refit = PartBuilder(worker, layer), _fetched(scales), worker.method.refit
    assert refit
    routers = [_folded(worker, layer, key, fetched) for key in site.routers]
    refitted = refit(torch.cat(routers).float()[None], checked(worker, total))[0].split(
        [len(router) for router in routers]
    )
    for key, router in zip(site.routers, refitted, strict=True):
        builder.add_float(worker.plan.names.layers[layer].keys[key], router)
    return builder.finish("routers")


def _folded(worker: Worker, layer: int, key: str, scales: folds.Scales) -> Tensor:
    tensor = worker.source_tensor(layer, key)
    return folds.folded(key, tensor, worker.plan.layers[layer], scales) if scales else tensor


def _fetched(scales: Scales) -> dict[str, Tensor]:
    return {tap: stored.get() for tap, stored in scales.items()}
