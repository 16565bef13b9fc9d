"""A schedule's steps on the routed experts: find each one's tokens, and solve them in groups, side by side."""

import math
from collections.abc import Awaitable, Sequence
from typing import NamedTuple

from rayquant.methods.moe.rows import RoutedRows
from rayquant.methods.moe.tokens import select
from rayquant.pipeline.activations import Activations
from rayquant.pipeline.layer_steps import LayerSteps, Observations
from rayquant.pipeline.planning.memory import LayerMemory
from rayquant.tasks.observe import StripedStatistics
from rayquant.tasks.part_files import WrittenPart
from rayquant.tasks.parts import WritePart
from rayquant.tasks.passes import ShardGroup
from rayquant.tasks.route import (
    CollectTargets,
    ExpertRowSources,
    ExpertTargets,
    GatherRows,
    RoutedTokens,
    RouteTokens,
    RowSource,
)
from rayquant.tasks.solve_experts import Prior, SolveExperts
from rayquant.tasks.static_scales import WriteExpertInputScales
from rayquant.tasks.stored import Stored
from rayquant.tasks.task import Near


class RoutedGroup(NamedTuple):
    """What the experts get of one shard group."""

    tokens: RoutedTokens
    targets: ExpertTargets | None = None


class ExpertSteps:
    """In a layer without experts to solve, each step gives nothing."""

    def __init__(self, layer: LayerSteps) -> None:
        self._layer = layer
        self._tasks = layer.tasks
        self._expert_groups = layer.plan.solved_groups(layer.index)

    async def routed_in(self, observations: Observations) -> list[RoutedGroup]:
        return [RoutedGroup(one.routed) for one in await self._tasks.gathered(observations) if one.routed]

    async def route(self, inputs: Activations) -> list[RoutedGroup]:
        """In the quantized model. This is the last use of the source's activations, if `inputs` has any."""
        layer = self._layer.quantized

        async def collect(group: Awaitable[ShardGroup], source: Awaitable[ShardGroup]) -> ExpertTargets:
            task = CollectTargets(layer, await group, await source)
            return await self._tasks.run(task, task.inputs.numbers)

        if not self._expert_groups:
            return []
        groups = await self._tasks.gathered(inputs.quantized)
        targets: Sequence[ExpertTargets | None] = [None] * len(groups)
        if inputs.source:
            targets = await self._tasks.gathered(map(collect, inputs.quantized, inputs.take_source()))
        routed = await self._tasks.gathered(
            self._tasks.run(RouteTokens(layer, group), group.numbers) for group in groups
        )
        return list(map(RoutedGroup, routed, targets))

    async def solve(
        self, routed: Sequence[RoutedGroup] = (), input_statistics: StripedStatistics | None = None
    ) -> list[WrittenPart]:
        """With the `input_statistics` of all tokens, each expert gets a prior."""
        if not self._expert_groups:
            return []
        layer = self._layer
        execution = layer.plan.execution
        memory = LayerMemory(layer.plan, layer.index, self._tasks.executor.nodes())
        calibrating = layer.calibrating(routed)
        cap = layer.recipe.max_expert_tokens
        held_out_cap = math.ceil(cap * execution.shards[-1].tokens / execution.tokens) if execution.holds_out else 0
        rows = await self._row_sources(calibrating, cap, memory.copies_routed_rows)
        held_out = await self._row_sources(routed[len(calibrating) :], held_out_cap, memory.copies_routed_rows)
        prior = await self._prior(calibrating, input_statistics) if input_statistics else None
        scales = layer.scales.get(layer.plan.layers[layer.index].expert_input_group.input_module)
        counts = [group.tokens.counts for group in calibrating]

        def task_for(ids: range, own_rows: ExpertRowSources, own_held_out: ExpertRowSources) -> SolveExperts:
            tokens = [sum(count.own[expert] + count.extra[expert] for count in counts) for expert in ids]
            kept = sum(min(cap, count) for count in tokens)
            working_bytes = memory.solving_experts(len(ids), kept)
            return SolveExperts(layer.index, ids, tokens, own_rows, own_held_out, scales, prior, working_bytes)

        tasks = map(task_for, self._expert_groups, rows, held_out)
        parts, global_scales = zip(*await self._tasks.gathered(map(self._solve_group, tasks)), strict=True)
        if global_scales[0] is None:
            return list(parts)
        # The smallest divisor has the widest range.
        gate_up, down = map(min, zip(*global_scales, strict=True))
        return [*parts, await self._tasks.run(WriteExpertInputScales(layer.index, gate_up, down))]

    async def _solve_group(self, task: SolveExperts) -> tuple[WrittenPart, list[float] | None]:
        solved = await self._tasks.run(task)
        write = WritePart(task.layer, f"experts-{task.ids.start:04d}", solved.content)
        part = await self._tasks.run(write, Near(solved.content.actor))
        return WrittenPart(part, solved.records), solved.input_global_scales

    async def _row_sources(self, routed: Sequence[RoutedGroup], cap: int, as_copies: bool) -> list[ExpertRowSources]:
        """For each expert group."""
        if not routed:
            return [[] for _ in self._expert_groups]
        counts = [group.tokens.counts for group in routed]
        sources = [
            [RowSource(*group, selection) for group, selection in zip(routed, select(counts, ids, cap), strict=True)]
            for ids in self._expert_groups
        ]
        if not as_copies:
            return list(sources)
        by_shard_group = await self._tasks.gathered(map(self._copied, zip(*sources, strict=True)))
        return list(zip(*by_shard_group, strict=True))

    async def _prior(self, routed: Sequence[RoutedGroup], statistics: StripedStatistics) -> Prior:
        """Its few rows are always copied, so that no group needs all the tokens for their sake."""
        sources = [RowSource(tokens, targets, targets.prior) for tokens, targets in routed if targets]
        copies = await self._tasks.gathered(self._copied([source]) for source in sources)
        return Prior(statistics, [rows for (rows,) in copies])

    async def _copied(self, sources: Sequence[RowSource]) -> list[Stored[RoutedRows]]:
        """`sources` are all of one shard group."""
        return await self._tasks.run(GatherRows(self._layer.index, sources), Near(sources[0].routed.inputs.actor))
