"""The driver's loop over the layers: begin each as early as its inputs allow, then check and commit them in order."""

import time
from asyncio import Task
from collections import deque
from collections.abc import Awaitable, Sequence
from dataclasses import replace

from rayquant.actors.messages import Weights
from rayquant.calibration.rows import Rows
from rayquant.errors import RayquantError
from rayquant.events import LayerDone
from rayquant.methods.registry import METHODS
from rayquant.pipeline.comparison import compare_layer, compare_logits
from rayquant.pipeline.dispatch import Dispatcher
from rayquant.pipeline.layer_steps import LayerSteps
from rayquant.pipeline.sizing import cut_lanes, cut_shards
from rayquant.pipeline.streams import Streams
from rayquant.pipeline.work_directory import Commit, Save, WorkDirectory, save_folder
from rayquant.plan import Plan
from rayquant.settings import Settings


class LayerLoop:
    """Commits the layers up to `end`, after the `commits` of an earlier run."""

    def __init__(
        self,
        tasks: Dispatcher,
        plan: Plan,
        work: WorkDirectory,
        settings: Settings,
        commits: Sequence[Commit],
        end: int,
    ) -> None:
        self.tasks, self.plan, self.work, self.settings, self.end = tasks, plan, work, settings, end
        self.method, self.commits = METHODS[settings.method], list(commits)
        self._checks, self._last_save = Streams([], []), time.monotonic()

    async def run(self, rows: Rows) -> list[Commit]:
        streams = await self._catch_up(rows)
        under_way: deque[Task[None]] = deque()
        for layer in range(len(self.commits), self.end):
            solved, streams = await LayerSteps(self.tasks, self.plan, self.method, layer).begin(streams)
            previous = under_way[-1] if under_way else None
            under_way.append(self.tasks.start(self._commit(layer, solved, streams, previous)))
            # A layer for each actor, and one to spare, bounds the activations and statistics that are held.
            if len(under_way) > self.tasks.pool.size:
                await under_way.popleft()
        await under_way[-1]
        return self.commits

    async def _catch_up(self, rows: Rows) -> Streams:
        """Start from the latest saved activations, and replay the committed layers since."""
        tasks, execution = self.tasks, self.plan.execution
        lanes, check_shards = cut_lanes(execution, tasks.pool.size), cut_shards([len(row) for row in rows.checks])
        check_lanes = [range(len(check_shards))] if check_shards else []
        if save := self.work.latest_save():
            streams = Streams.restored(tasks, lanes, save.calibration)
            self._checks = Streams.restored(tasks, check_lanes, save.checks)
        else:
            streams = Streams.embedded(tasks, lanes, execution.shards, rows.calibration).only(self.method.calibrates_on)
            self._checks = Streams.embedded(tasks, check_lanes, check_shards, rows.checks)
        for layer in range(save.next_layer if save else 0, len(self.commits)):
            streams = streams.advanced(tasks, layer, self.commits[layer].parts)
            await self._checked(layer, self.commits[layer])
            await streams.pairs()
        return streams

    async def _commit(
        self, layer: int, solved: Awaitable[Commit], outputs: Streams, previous: Task[None] | None
    ) -> None:
        if previous:
            await previous
        commit, is_last = await self._checked(layer, await solved), layer == len(self.plan.layers) - 1
        if is_last and commit.check:
            commit = replace(commit, scores=await compare_logits(self.tasks, self._checks))
        self.work.commit(layer, commit)
        self.commits.append(commit)
        self.tasks.listener(LayerDone(layer, sum(bool(record.fallback) for record in commit.records), commit.check))
        stop_if_blown_up(commit, self.settings)
        if not is_last and (layer + 1 == self.end or time.monotonic() - self._last_save >= self.settings.save_every):
            folder = save_folder(layer + 1)
            parts = [
                await s.saved(self.tasks, f"{folder}/{n}") for n, s in (("rows", outputs), ("checks", self._checks))
            ]
            self.work.commit_save(Save(layer + 1, *parts))
            self._last_save = time.monotonic()

    async def _checked(self, layer: int, commit: Commit) -> Commit:
        if not self._checks.ours:
            return commit
        check, self._checks = compare_layer(self.tasks, self._checks, Weights(layer, commit.parts))
        return replace(commit, check=await check)


def stop_if_blown_up(commit: Commit, settings: Settings) -> None:
    if (check := commit.check) and check.error > settings.max_check_error:
        raise RayquantError(
            f"After layer {check.layer} the check rows' hidden states are off by {check.error:.0%}, so the model "
            "would be broken; use more bits or smaller groups, or go on from here with a higher --max-check-error."
        )
