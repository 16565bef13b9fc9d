"""The tasks of one layer, and what each of them waits for."""

import math
from asyncio import Task
from collections.abc import Awaitable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from rayquant.actors import dense_tasks, expert_tasks, routing_tasks, statistics_tasks, storage_tasks, training_tasks
from rayquant.actors.messages import (
    GroupInputs,
    GroupRows,
    Lane,
    LaneRows,
    Result,
    Solved,
    Stored,
    Striped,
    Weights,
    layer_folder,
)
from rayquant.actors.scheduler import Near
from rayquant.blueprint import Plan
from rayquant.events import LinearRecord, Stage
from rayquant.methods.problem import Method
from rayquant.models.structure import Site
from rayquant.pipeline.dispatch import Dispatcher
from rayquant.pipeline.expert_rows import Routed, rows_by_group
from rayquant.pipeline.planning.memory import gathers_rows_ahead
from rayquant.pipeline.state.work_directory import Commit
from rayquant.pipeline.streams import Streams, payload_lane
from rayquant.pipeline.sums import added, stripes_for

Scales = Mapping[str, Stored[Any]]
Totals = Mapping[str, Striped[Any]]
"""A site's tap to its statistics over all lanes."""
Pairs = Sequence[tuple[Lane, Lane | None]]


class LayerSteps:
    def __init__(self, tasks: Dispatcher, plan: Plan, method: Method, layer: int) -> None:
        self.tasks, self.plan, self.method, self.layer = tasks, plan, method, layer
        self.structure, self.groups = plan.layers[layer], plan.solved_groups(layer)
        self.is_last = layer == len(plan.layers) - 1
        self.trains = plan.execution.holds_out
        self.counted = slice(-1 if self.trains else None)
        """The lanes that enter statistics."""
        self.is_pipelined = method.is_pipelined
        self.surveyed = [site for site in self.structure.sites if site.fold or (self.is_pipelined and site.linears)]
        # Where layers form a pipeline, each has an actor of its own. Otherwise the actors share the current one.
        self.home: Hashable | None = ("layer", layer) if self.is_pipelined else None

    async def begin(self, streams: Streams) -> tuple[Task[Commit], Streams]:
        """Returns as soon as the next layer may begin, with this layer's result and the streams behind it."""
        start = self.tasks.start
        stripes = {site: stripes_for(site, len(streams.source)) for site in self.surveyed if streams.source}
        surveys = [start(self._survey(lane, stripes)) for lane in streams.source]
        source = [start(payload_lane(*pair, 0)) for pair in zip(streams.source, surveys, strict=True)]
        if self.is_pipelined:
            return start(self._solve_at_once(surveys, stripes)), Streams(source, [])
        scales = await self._choose_scales(await self._totals(surveys[self.counted], stripes))
        del surveys  # and with them their Gram matrices
        commit = start(self._solve_in_order(await streams.pairs(), scales))
        onward = Streams([], [] if self.is_last else streams.ours)
        return commit, Streams(source, onward.advanced(self.tasks, self.layer, (await commit).parts).ours)

    async def _solve_at_once(self, surveys: Sequence[Awaitable[Routed]], stripes: Mapping[Site, int]) -> Commit:
        """Nothing here depends on any rounding, so nothing waits but for the scales."""
        totals = await self._totals(surveys, stripes)
        scales = await self._choose_scales(totals)
        dense = [self._solve(site, totals.get(site.tap), scales) for site in self.structure.sites if site.linears]
        experts = self.tasks.start(self._solve_experts([await lane for lane in surveys], scales, None))
        return Commit.of([*await self.tasks.gathered([*self._fold(scales), *dense]), *await experts])

    async def _solve_in_order(self, lanes: Pairs, scales: Scales) -> Commit:
        """Each site is observed behind the sites before it, as they are stored. The routed experts come last."""
        solved, pooled = await self.tasks.gathered(self._fold(scales)), None
        for site in (site for site in self.structure.sites if site.linears or self.method.refit):
            stripes = stripes_for(site, len(counted := lanes[self.counted]))
            arguments = self._behind(solved), site, stripes, scales.get(site.tap)
            observed = self._on_lanes(f"observing {site.tap}", statistics_tasks.observe, counted, stripes, *arguments)
            total = await added(self.tasks, self.layer, [lane.payloads for lane in await observed])
            steps = [self._solve(site, total, scales)] if site.linears else []
            if site.routers and self.method.refit and not site.residual:
                steps.append(
                    self._part("refitting routers", dense_tasks.refit_routers, self.layer, site, total, scales)
                )
            solved += await self.tasks.gathered(steps)
            pooled = total if site.feeds_experts and self.method.refit else pooled
        if self.trains and self.structure.linears:
            solved.append(await self._part("training", training_tasks.train_linears, self._behind(solved), lanes))
        if self.groups:
            payloads = len(LaneRows._fields) + bool(pooled)
            routed = await self._on_lanes("routing", routing_tasks.route, lanes, payloads, self._behind(solved))
            solved += await self._solve_experts(routed, scales, pooled)
        return Commit.of(solved)

    def _behind(self, solved: Sequence[Solved]) -> Weights:
        return Weights(self.layer, Commit.of(solved).parts)

    async def _survey(self, pending: Awaitable[Lane], stripes: Mapping[Site, int]) -> Routed:
        lane = await pending
        routes = self.is_pipelined and bool(self.groups)
        payloads = 1 + sum(stripes.values()) + len(LaneRows._fields) * routes
        task = statistics_tasks.survey, self.layer, stripes, lane
        return await self._run("observing the source", *task, payloads=payloads, home=self.home or lane.shards)

    async def _totals(self, surveys: Sequence[Awaitable[Routed]], stripes: Mapping[Site, int]) -> Totals:
        lanes, bounds = [await lane for lane in surveys], pairwise(accumulate(stripes.values(), initial=1))
        sums = (added(self.tasks, self.layer, [lane.payloads[slice(*span)] for lane in lanes]) for span in bounds)
        return dict(zip((site.tap for site in stripes), await self.tasks.gathered(sums), strict=True))

    async def _choose_scales(self, totals: Totals) -> Scales:
        async def choose(site: Site) -> tuple[str, Stored[Any]]:
            task = dense_tasks.choose_scales, self.layer, site, totals[site.tap]
            return site.tap, (await self._run(f"scaling {site.tap}", *task, payloads=1)).payloads[0]

        return dict(await self.tasks.gathered(choose(site) for site in self.structure.sites if site.fold))

    def _fold(self, scales: Scales) -> list[Awaitable[Solved]]:
        return [self._part("folding scales", dense_tasks.fold_floats, self.layer, scales)] if scales else []

    async def _solve(self, site: Site, total: Striped[Any] | None, scales: Scales) -> Solved:
        stage = f"solving {site.tap}"
        tiles = await self.tasks.gathered(
            self._run(stage, dense_tasks.solve_tile, self.layer, site, tile, total, scales, payloads=1)
            for tile in self.plan.tiles(self.layer, site)
        )
        pieces, home = [tile.payloads[0] for tile in tiles], Near(tiles[-1].actor)
        joined = await self._run(stage, dense_tasks.join_tiles, self.layer, site, pieces, home=home)
        return Solved(joined.receipt.part, _merged([one for tile in tiles for one in stamped(tile.receipt, tile)]))

    async def _solve_experts(
        self, lanes: Sequence[Routed], scales: Scales, pooled: Striped[Any] | None
    ) -> list[Solved]:
        if not self.groups:
            return []
        assert self.plan.recipe
        counted = lanes[self.counted]
        cap = self.plan.recipe.max_expert_tokens
        held_out_cap = (
            math.ceil(cap * self.plan.execution.shards[-1].tokens / self.plan.execution.tokens) if self.trains else 0
        )
        ahead = bool(lanes) and gathers_rows_ahead(self.plan, self.layer, self.tasks.pool.nodes())
        rows = await rows_by_group(self.tasks, self.layer, counted, self.groups, cap, ahead)
        held_out = await rows_by_group(self.tasks, self.layer, lanes[len(counted) :], self.groups, held_out_cap, ahead)
        unrouted = [lane.payloads[0] for lane in counted if pooled]
        shared = scales.get(self.structure.expert_site.tap)

        def solve(ids: range, own_rows: GroupRows, own_held_out: GroupRows) -> Awaitable[Solved]:
            tokens = [sum(lane.receipt.own[expert] + lane.receipt.lent[expert] for lane in counted) for expert in ids]
            inputs = GroupInputs(ids, tokens, own_rows, unrouted, own_held_out, shared, pooled)
            return self._solve_group(inputs)

        return await self.tasks.gathered(map(solve, self.groups, rows, held_out))

    async def _solve_group(self, inputs: GroupInputs) -> Solved:
        """Its file is hashed and written while the actor's device goes on with the next group."""
        ids = inputs.ids
        how = {"role": "experts", "home": None, "weight": sum(inputs.tokens), "reads": (self.layer, ids)}
        stage = f"solving experts {ids[0]}-{ids[-1]}"
        solved = await self._run(stage, expert_tasks.solve_group, self.layer, inputs, payloads=1, **how)
        stem = f"{layer_folder(self.layer)}/experts-{ids.start:04d}"
        task = storage_tasks.write_part, stem, solved.payloads[0]
        written = await self._run("writing weights", *task, role="storage", home=Near(solved.actor))
        return Solved(written.receipt, stamped(solved.receipt, solved))

    async def _run(self, stage: str, task: Any, *arguments: Any, **how: Any) -> Result[Any]:
        return await self.tasks.run(Stage(stage, self.layer), task, *arguments, **{"home": self.home} | how)

    async def _part(self, stage: str, task: Any, *arguments: Any, **how: Any) -> Solved:
        result = await self._run(stage, task, *arguments, **how)
        return Solved(result.receipt.part, stamped(result.receipt.records, result))

    async def _on_lanes(self, stage: str, task: Any, lanes: Pairs, payloads: int, *arguments: Any) -> list[Result[Any]]:
        return await self.tasks.gathered(
            self._run(stage, task, *arguments, lane, source, payloads=payloads, home=lane.shards)
            for lane, source in lanes
        )


def stamped(records: Sequence[LinearRecord], result: Result[Any]) -> tuple[LinearRecord, ...]:
    """With equal shares of their task's time."""
    seconds, peak = result.usage.seconds / max(1, len(records)), result.usage.peak_memory_bytes
    return tuple(replace(record, seconds=seconds, peak_memory_bytes=peak, actor=result.actor) for record in records)


def _merged(records: Sequence[LinearRecord]) -> tuple[LinearRecord, ...]:
    """One for each linear, from those of its tiles."""
    by_module: dict[str, list[LinearRecord]] = {}
    for record in records:
        by_module.setdefault(record.module, []).append(record)
    return tuple(
        replace(
            tiles[0],
            error=math.hypot(*(tile.error for tile in tiles)) / math.sqrt(len(tiles)),
            seconds=sum(tile.seconds for tile in tiles),
        )
        for tiles in by_module.values()
    )
