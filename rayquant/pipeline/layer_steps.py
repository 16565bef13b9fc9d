"""The tasks of one layer, and what each of them waits for."""

from asyncio import Task
from collections.abc import Awaitable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rayquant.actors import dense_tasks, expert_tasks
from rayquant.actors.messages import Lane, Outcome, Solved, Stored, Weights
from rayquant.events import Stage
from rayquant.methods.registry import METHODS
from rayquant.models.structure import Site
from rayquant.pipeline import streams
from rayquant.pipeline.dispatch import Dispatcher, gathered
from rayquant.pipeline.streams import Stream
from rayquant.pipeline.work_directory import Commit
from rayquant.plan import Plan

Sums = Sequence[Stored[Any]]
"""One payload from each lane."""
Scales = Mapping[str, Stored[Any]]


@dataclass(frozen=True)
class Routing:
    counts: list[int]
    """Tokens routed to each expert."""
    rows: list[Sums]
    """For each expert group."""

    @classmethod
    def of(cls, lanes: Sequence[Outcome[list[int]]], groups: int) -> "Routing":
        counts = [sum(column) for column in zip(*(lane.receipt for lane in lanes), strict=True)]
        return cls(counts, [[lane.payloads[group - groups] for lane in lanes] for group in range(groups)])


class LayerSteps:
    def __init__(self, tasks: Dispatcher, plan: Plan, layer: int) -> None:
        self.tasks, self.layer = tasks, layer
        self.method, self.structure = METHODS[plan.recipe.method], plan.layers[layer]
        self.groups = plan.expert_groups(layer)
        self.dense_sites = [site for site in self.structure.sites if site.linears]
        # Where layers form a pipeline, each has an actor of its own. Otherwise the actors share the current one.
        self.home: Hashable | None = None if self.method.calibrates_on == "quantized" else ("layer", layer)

    async def begin(self, stream: Stream, advance: bool) -> tuple[Task[Commit], Stream]:
        """Returns as soon as the next layer may begin, with this layer's result and its output stream."""
        if self.method.calibrates_on == "nothing":
            return self.tasks.start(self._round_plainly()), []
        if self.method.calibrates_on == "source":
            surveys = [self.tasks.start(self._survey(lane)) for lane in stream]
            outputs = [self.tasks.start(_output_of(*pair)) for pair in zip(stream, surveys, strict=True)]
            return self.tasks.start(self._solve_at_once(surveys)), outputs
        commit = self.tasks.start(self._solve_in_order(await gathered(stream)))
        return commit, self.replay(stream if advance else [], await commit)

    def replay(self, stream: Stream, commit: Commit) -> Stream:
        """Take the stream through a layer that is solved."""
        parts = commit.parts if self.method.calibrates_on == "quantized" else None
        return streams.advanced(self.tasks, stream, Weights(self.layer, parts))

    async def _round_plainly(self) -> Commit:
        idle = Routing([0] * sum(map(len, self.groups)), [[] for _ in self.groups])
        dense = [self._solve(site, [], {}) for site in self.dense_sites]
        return Commit.of(await gathered([*dense, *self._solve_experts(idle, {})]))

    async def _solve_at_once(self, surveys: Sequence[Awaitable[Outcome[list[int]]]]) -> Commit:
        """The source's activations do not depend on any rounding, so nothing here waits but for the scales."""
        lanes, sites = await gathered(surveys), self.structure.sites
        sums = {site.tap: [lane.payloads[1 + index] for lane in lanes] for index, site in enumerate(sites)}
        scales = await self._choose_scales(sums)
        dense = [self._solve(site, sums[site.tap], scales) for site in self.dense_sites]
        experts = self._solve_experts(Routing.of(lanes, len(self.groups)), scales)
        return Commit.of(await gathered([self._fold(scales), *dense, *experts]))

    async def _solve_in_order(self, lanes: Sequence[Lane]) -> Commit:
        """Each site is observed behind the sites before it, as they are stored."""
        solved: list[Solved] = []
        for site in self.dense_sites:
            weights = Weights(self.layer, Commit.of(solved).parts)
            observed = await self._on_lanes(f"observing {site.tap}", dense_tasks.observe, lanes, 1, weights, site)
            solved.append(await self._solve(site, [lane.payloads[0] for lane in observed], {}))
        if self.groups:
            weights = Weights(self.layer, Commit.of(solved).parts)
            routed = await self._on_lanes("routing", expert_tasks.route, lanes, len(self.groups), weights)
            solved += await gathered(self._solve_experts(Routing.of(routed, len(self.groups)), {}))
        return Commit.of(solved)

    async def _survey(self, lane: Awaitable[Lane]) -> Outcome[list[int]]:
        payloads = 1 + len(self.structure.sites) + len(self.groups)
        return await self._run("observing", dense_tasks.survey, await lane, payloads=payloads)

    async def _choose_scales(self, sums: Mapping[str, Sums]) -> Scales:
        sites = [site for site in self.structure.sites if site.fold]
        chosen = await gathered(
            self._run(f"scaling {site.tap}", dense_tasks.choose_scales, site, sums[site.tap], payloads=1)
            for site in sites
        )
        return {site.tap: outcome.payloads[0] for site, outcome in zip(sites, chosen, strict=True)}

    async def _fold(self, scales: Scales) -> Solved:
        return await _receipt(self._run("folding scales", dense_tasks.fold_floats, scales))

    async def _solve(self, site: Site, sums: Sums, scales: Scales) -> Solved:
        return await _receipt(self._run(f"solving {site.tap}", dense_tasks.solve, site, sums, scales))

    def _solve_experts(self, routing: Routing, scales: Scales) -> list[Awaitable[Solved]]:
        def solve(group: range, rows: Sums) -> Awaitable[Solved]:
            arguments = (group, routing.counts, rows, scales.get(self.structure.expert_site.tap))
            stage, tokens = f"solving experts {group[0]}-{group[-1]}", sum(routing.counts[e] for e in group)
            return _receipt(self._run(stage, expert_tasks.solve_group, *arguments, weight=tokens))

        return [solve(group, rows) for group, rows in zip(self.groups, routing.rows, strict=True)]

    async def _run(self, stage: str, task: Any, *arguments: Any, payloads: int = 0, weight: int = 0) -> Outcome[Any]:
        where = Stage(stage, self.layer)
        return await self.tasks.run(
            where, task, self.layer, *arguments, payloads=payloads, home=self.home, weight=weight
        )

    async def _on_lanes(
        self, stage: str, task: Any, lanes: Sequence[Lane], payloads: int, *arguments: Any
    ) -> list[Outcome[Any]]:
        where = Stage(stage, self.layer)
        return await gathered(
            self.tasks.run(where, task, *arguments, lane, payloads=payloads, home=lane.shards) for lane in lanes
        )


async def _output_of(lane: Awaitable[Lane], survey: Awaitable[Outcome[Any]]) -> Lane:
    return Lane((await lane).shards, (await survey).payloads[0])


async def _receipt(outcome: Awaitable[Outcome[Solved]]) -> Solved:
    return (await outcome).receipt
