"""The driver's loop over the layers: begin each as early as its inputs allow, then check and commit them in order."""

import time
from asyncio import Task
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from rayquant.actors import storage_tasks
from rayquant.actors.messages import DamagedSave, Solved, Weights
from rayquant.blueprint import Plan
from rayquant.errors import RayquantError
from rayquant.events import LayerDone, Notice, Stage
from rayquant.methods.registry import method_of
from rayquant.pipeline.comparison import compare_layer, compare_logits, scores_of
from rayquant.pipeline.dispatch import Dispatcher, supervised
from rayquant.pipeline.layer_steps import LayerSteps, stamped
from rayquant.pipeline.monitoring.stage_clock import StageClock
from rayquant.pipeline.planning.job_rows import JobRows
from rayquant.pipeline.planning.output_tensors import Conversion
from rayquant.pipeline.planning.partition import cut_lanes, cut_shards, save_interval
from rayquant.pipeline.state.work_directory import Commit, Save, WorkDirectory, save_folder
from rayquant.pipeline.streams import Streams
from rayquant.settings import Settings

_ROWS_WITH_LOGPROBS = 8


@dataclass
class LayerLoop:
    """Commits the layers up to `end`. `commits` grows as it does, so that `run` can be called again after a setback."""

    plan: Plan
    conversions: Mapping[int | None, Sequence[Conversion]]
    work: WorkDirectory
    settings: Settings
    commits: list[Commit]
    end: int
    on_commit: Callable[[int, Commit], None]
    clock: StageClock

    async def run(self, tasks: Dispatcher, rows: JobRows) -> None:
        self._rows = rows
        self._check_shards = cut_shards([len(row) for row in rows.checks])
        self._lanes = cut_lanes(self.plan.execution, tasks.pool.count("dense"))
        self._last_save = time.monotonic()
        streams = await self._catch_up(tasks)
        under_way: deque[Task[None]] = deque()
        for layer in range(len(self.commits), self.end):
            streams = self._fitted_to_pool(tasks, streams)
            converted = tasks.start(convert(tasks, layer, self.conversions.get(layer, ())))
            solved, streams = await LayerSteps(tasks, self.plan, method_of(self.settings), layer).begin(streams)
            previous = under_way[-1] if under_way else None
            under_way.append(tasks.start(self._commit(tasks, layer, converted, solved, streams, previous)))
            while len(under_way) > self._most_uncommitted(tasks):
                await under_way.popleft()
        await tasks.gathered(under_way)

    def _most_uncommitted(self, tasks: Dispatcher) -> int:
        """Each holds its outputs until it is checked and saved, so this bounds the activations behind a slow commit.

        A pipeline needs a layer for each actor. Otherwise the one layer's outputs are the next one's inputs.
        """
        return tasks.pool.count("dense") if method_of(self.settings).is_pipelined else 1

    async def _catch_up(self, tasks: Dispatcher) -> Streams:
        """Start from the latest sound activations, and replay the committed layers since."""
        first, streams, self._checks = await self._restore(tasks)
        for layer in range(first, len(self.commits)):
            streams = streams.advanced(tasks, layer, self.commits[layer].parts)
            await self._checked(tasks, layer, self.commits[layer])
            await streams.pairs()
        return streams

    async def _restore(self, tasks: Dispatcher) -> tuple[int, Streams, Streams]:
        check_lanes = [range(len(self._check_shards))] if self._check_shards else []

        async def restored(own: Dispatcher, save: Save) -> tuple[int, Streams, Streams]:
            checks = Streams.restored(own, check_lanes, save.checks)
            return save.next_layer, Streams.restored(own, self._lanes, save.calibration), checks

        while save := self.work.latest_save():
            try:
                return await supervised(tasks.pool, lambda own: restored(own, save))
            except DamagedSave:
                tasks.listener(Notice(f"The activations saved before layer {save.next_layer} are damaged."))
                self.work.drop_saves(after=save.next_layer - 1)
        needed, shards = method_of(self.settings).calibrates_on, self.plan.execution.shards
        streams = Streams.embedded(tasks, self._lanes, shards, self._rows.calibration, needed)
        return 0, streams, Streams.embedded(tasks, check_lanes, self._check_shards, self._rows.checks)

    def _fitted_to_pool(self, tasks: Dispatcher, streams: Streams) -> Streams:
        """Actors that have joined get lanes of their own."""
        old, self._lanes = self._lanes, cut_lanes(self.plan.execution, tasks.pool.count("dense"))
        return streams if old == self._lanes else streams.regrouped(tasks, old, self._lanes)

    async def _commit(
        self,
        tasks: Dispatcher,
        layer: int,
        converted: Awaitable[Commit],
        solved: Awaitable[Commit],
        outputs: Streams,
        previous: Task[None] | None,
    ) -> None:
        if previous:
            await previous
        commit, is_last = await self._checked(tasks, layer, await solved), layer == len(self.plan.layers) - 1
        if is_last and commit.check:
            commit = await self._scored(tasks, commit)
        commit = replace(commit, parts=(*(await converted).parts, *commit.parts), stage_seconds=self.clock.take())
        self.work.commit(layer, commit)
        self.commits.append(commit)
        self.on_commit(layer, commit)
        tasks.listener(LayerDone(layer, sum(bool(record.fallback) for record in commit.records), commit.check))
        stop_if_blown_up(commit, self.settings)
        save_every = save_interval(self.plan) if self.settings.save_every is None else self.settings.save_every
        if not is_last and (layer + 1 == self.end or time.monotonic() - self._last_save >= save_every):
            folder = save_folder(layer + 1)
            rows = await outputs.saved(tasks, f"{folder}/rows")
            self.work.commit_save(Save(layer + 1, rows, await self._checks.saved(tasks, f"{folder}/checks")))
            self._last_save = time.monotonic()

    async def _checked(self, tasks: Dispatcher, layer: int, commit: Commit) -> Commit:
        if not self._checks.ours:
            return commit
        check, self._checks = compare_layer(tasks, self._checks, Weights(layer, commit.parts))
        return replace(commit, check=await check)

    async def _scored(self, tasks: Dispatcher, commit: Commit) -> Commit:
        """Scores without a standard error are not published. They only tell whether the model is ruined."""
        found = await compare_logits(tasks, self._checks, keep_logprobs=self._rows.give_a_score)
        scores = scores_of(found)
        if not (scores and self._rows.give_a_score):
            return replace(commit, scores=scores and replace(scores, kl_error=None))
        numbers = [number for shard in self._check_shards for batch in shard.batches for number in batch]
        by_number = dict(zip(numbers, found, strict=True))
        logprobs = tuple(by_number[number].logprobs for number in sorted(numbers)[:_ROWS_WITH_LOGPROBS])
        return replace(commit, scores=scores, logprobs=logprobs)


async def convert(tasks: Dispatcher, layer: int | None, conversions: Sequence[Conversion]) -> Commit:
    """Nothing waits for these but the commit, so they fill time that actors would spend idle."""
    stage = Stage("converting tensors", layer)
    results = await tasks.gathered(
        tasks.run(stage, storage_tasks.convert, layer, keys, spare=True) for keys in conversions
    )
    return Commit.of([Solved(result.receipt.part, stamped(result.receipt.records, result)) for result in results])


def stop_if_blown_up(commit: Commit, settings: Settings) -> None:
    if (check := commit.check) and check.error > settings.max_check_error:
        raise RayquantError(
            f"After layer {check.layer} the check rows' hidden states are off by {check.error:.0%}, so the model "
            "would be broken; use more bits or smaller groups, or go on from here with a higher --max-check-error."
        )
    if commit.scores and not commit.scores.kl <= settings.max_check_kl:
        raise RayquantError(
            f"The check rows' KL from the source is {commit.scores.kl:.3g}, so the model would be broken; "
            "use more bits or smaller groups, or finish it as it is with a higher --max-check-kl."
        )
