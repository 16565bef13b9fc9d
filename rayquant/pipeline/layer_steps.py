"""The tasks of one layer, and what each of them waits for."""

from asyncio import Task
from collections.abc import Awaitable, Hashable, Mapping, Sequence
from typing import Any

from rayquant.actors import dense_tasks, expert_tasks, routing_tasks, training_tasks
from rayquant.actors.messages import GroupInputs, Lane, Outcome, Solved, Stored, Weights
from rayquant.events import Stage
from rayquant.methods.problem import Method
from rayquant.models.structure import Site
from rayquant.pipeline.dispatch import Dispatcher, gathered
from rayquant.pipeline.streams import Streams, payload_lane
from rayquant.pipeline.work_directory import Commit
from rayquant.plan import Plan

Sums = Sequence[Stored[Any]]
"""One payload from each lane."""
Scales = Mapping[str, Stored[Any]]
Pairs = Sequence[tuple[Lane, Lane | None]]
Routed = Outcome[list[int]]
"""A lane's tokens for each expert. Its last payloads are the rows of each group."""


class LayerSteps:
    def __init__(self, tasks: Dispatcher, plan: Plan, method: Method, layer: int) -> None:
        self.tasks, self.method, self.layer = tasks, method, layer
        self.structure, self.groups = plan.layers[layer], plan.expert_groups(layer)
        self.dense_sites = [site for site in self.structure.sites if site.linears]
        self.is_last = layer == len(plan.layers) - 1
        self.trains = plan.execution.holds_out
        self.counted = slice(-1 if self.trains else None)
        """The lanes that enter statistics."""
        self.is_pipelined = method.calibrates_on in ("nothing", "source")
        # Where layers form a pipeline, each has an actor of its own. Otherwise the actors share the current one.
        self.home: Hashable | None = ("layer", layer) if self.is_pipelined else None

    async def begin(self, streams: Streams) -> tuple[Task[Commit], Streams]:
        """Returns as soon as the next layer may begin, with this layer's result and the streams behind it."""
        start = self.tasks.start
        surveys = [start(self._survey(lane)) for lane in streams.source]
        source = [start(payload_lane(*pair, 0)) for pair in zip(streams.source, surveys, strict=True)]
        if self.is_pipelined:
            return start(self._solve_at_once(surveys)), Streams(source, [])
        commit = start(self._solve_in_order(await streams.pairs(), await gathered(surveys)))
        onward = Streams([], [] if self.is_last else streams.ours)
        return commit, Streams(source, onward.advanced(self.tasks, self.layer, (await commit).parts).ours)

    async def _solve_at_once(self, pending: Sequence[Awaitable[Routed]]) -> Commit:
        """Nothing here depends on any rounding, so nothing waits but for the scales."""
        surveys = await gathered(pending)
        scales, folds = await self._choose_scales(surveys)
        dense = [self._solve(site, self._surveyed(surveys, site), scales) for site in self.dense_sites]
        return Commit.of([*folds, *await gathered([*dense, *self._solve_experts(surveys, scales, [])])])

    async def _solve_in_order(self, lanes: Pairs, surveys: Sequence[Routed]) -> Commit:
        """Each site is observed behind the sites before it, as they are stored. The routed experts come last."""
        scales, solved = await self._choose_scales(surveys[self.counted])
        pooled: Sums = []
        for site in self.structure.sites if self.method.refit else self.dense_sites:
            arguments = self._behind(solved), site, scales.get(site.tap)
            observed = await self._on_lanes(
                f"observing {site.tap}", dense_tasks.observe, lanes[self.counted], 1, *arguments
            )
            sums = [lane.payloads[0] for lane in observed]
            solved.append(await self._solve(site, sums, scales))
            pooled = sums if site.feeds_experts else pooled
        if self.trains and self.dense_sites:
            solved.append(await self._receipt("training", training_tasks.train_linears, self._behind(solved), lanes))
        if self.groups:
            routed = await self._on_lanes("routing", routing_tasks.route, lanes, len(self.groups), self._behind(solved))
            solved += await gathered(self._solve_experts(routed, scales, pooled))
        return Commit.of(solved)

    def _behind(self, solved: Sequence[Solved]) -> Weights:
        return Weights(self.layer, Commit.of(solved).parts)

    async def _survey(self, pending: Awaitable[Lane]) -> Routed:
        lane, payloads = await pending, 1 + len(self.structure.sites) + len(self.groups) * self.is_pipelined
        stage, home = Stage("observing the source", self.layer), self.home or lane.shards
        return await self.tasks.run(stage, dense_tasks.survey, self.layer, lane, payloads=payloads, home=home)

    def _surveyed(self, surveys: Sequence[Routed], site: Site) -> Sums:
        return [lane.payloads[1 + self.structure.sites.index(site)] for lane in surveys]

    async def _choose_scales(self, surveys: Sequence[Routed]) -> tuple[Scales, list[Solved]]:
        """Each site's scales, and the part with the float tensors that they fold into."""

        async def choose(site: Site) -> tuple[str, Stored[Any]]:
            stage, arguments = (
                Stage(f"scaling {site.tap}", self.layer),
                (self.layer, site, self._surveyed(surveys, site)),
            )
            outcome = await self.tasks.run(stage, dense_tasks.choose_scales, *arguments, payloads=1, home=self.home)
            return site.tap, outcome.payloads[0]

        if not self.method.channel_scales:
            return {}, []
        scales = dict(await gathered(choose(site) for site in self.structure.sites if site.fold))
        return scales, [await self._receipt("folding scales", dense_tasks.fold_floats, self.layer, scales)]

    async def _solve(self, site: Site, sums: Sums, scales: Scales) -> Solved:
        return await self._receipt(f"solving {site.tap}", dense_tasks.solve, self.layer, site, sums, scales)

    def _solve_experts(self, lanes: Sequence[Routed], scales: Scales, pooled: Sums) -> list[Awaitable[Solved]]:
        def solve(place: int, ids: range) -> Awaitable[Solved]:
            rows = [lane.payloads[place - len(self.groups)] for lane in lanes]
            tokens = [sum(lane.receipt[expert] for lane in lanes[self.counted]) for expert in ids]
            shared = scales.get(self.structure.expert_site.tap)
            inputs = GroupInputs(ids, tokens, rows[self.counted], rows[-1] if self.trains else None, shared, pooled)
            stage = f"solving experts {ids[0]}-{ids[-1]}"
            return self._receipt(stage, expert_tasks.solve_group, self.layer, inputs, weight=sum(tokens))

        return [solve(place, ids) for place, ids in enumerate(self.groups)]

    async def _receipt(self, stage: str, task: Any, *arguments: Any, weight: int = 0) -> Solved:
        outcome: Outcome[Solved] = await self.tasks.run(
            Stage(stage, self.layer), task, *arguments, home=self.home, weight=weight
        )
        return outcome.receipt

    async def _on_lanes(
        self, stage: str, task: Any, lanes: Pairs, payloads: int, *arguments: Any
    ) -> list[Outcome[Any]]:
        where = Stage(stage, self.layer)
        return await gathered(
            self.tasks.run(where, task, *arguments, lane, source, payloads=payloads, home=lane.shards)
            for lane, source in lanes
        )
