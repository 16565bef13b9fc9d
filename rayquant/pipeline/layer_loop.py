"""The driver's loop over the layers: begin each as early as its inputs allow, and commit them in order."""

import time
from asyncio import Task
from collections import deque
from collections.abc import Awaitable, Sequence
from statistics import fmean

from rayquant.calibration.rows import Row
from rayquant.events import LayerDone
from rayquant.pipeline import streams
from rayquant.pipeline.dispatch import Dispatcher, gathered
from rayquant.pipeline.layer_steps import LayerSteps
from rayquant.pipeline.sizing import cut_lanes
from rayquant.pipeline.streams import Stream
from rayquant.pipeline.work_directory import Commit, Save, WorkDirectory, save_folder
from rayquant.plan import Plan


class LayerLoop:
    def __init__(self, tasks: Dispatcher, plan: Plan, work: WorkDirectory, save_every: float) -> None:
        self.tasks, self.plan, self.work, self.save_every = tasks, plan, work, save_every
        self.lanes = cut_lanes(plan.execution, tasks.pool.size)
        self._last_save = time.monotonic()

    async def run(self, rows: Sequence[Row], earlier: Sequence[Commit], end: int) -> list[Commit]:
        """Commit the layers up to `end`, after those that an earlier run committed."""
        commits = list(earlier)
        stream = await self._stream_after(rows, earlier)
        under_way: deque[tuple[Task[Commit], Stream]] = deque()
        for layer in range(len(earlier), end):
            is_last = layer == len(self.plan.layers) - 1
            result, stream = await LayerSteps(self.tasks, self.plan, layer).begin(stream, advance=not is_last)
            under_way.append((result, stream))
            # A layer for each actor, and one to spare, bounds the activations and statistics that are held.
            while under_way and (len(under_way) > self.tasks.pool.size or layer == end - 1 or under_way[0][0].done()):
                commits.append(await self._commit(len(commits), *under_way.popleft(), end))
        return commits

    async def _stream_after(self, rows: Sequence[Row], commits: Sequence[Commit]) -> Stream:
        """Start from the latest saved activations, and replay the committed layers since."""
        if save := self.work.latest_save():
            first, stream = save.next_layer, streams.restored(self.tasks, self.lanes, save.streams["calibration"])
        else:
            first, stream = 0, streams.embedded(self.tasks, self.lanes, self.plan.execution.shards, rows)
        for layer in range(first, len(commits)):
            stream = LayerSteps(self.tasks, self.plan, layer).replay(stream, commits[layer])
            await gathered(stream)
        return stream

    async def _commit(self, layer: int, result: Awaitable[Commit], outputs: Stream, end: int) -> Commit:
        commit = await result
        self.work.commit(layer, commit)
        error = fmean([record.error for record in commit.records] or [0])
        self.tasks.listener(LayerDone(layer, error, sum(bool(record.fallback) for record in commit.records)))
        is_due = layer + 1 == end or time.monotonic() - self._last_save >= self.save_every
        if outputs and is_due and layer + 1 < len(self.plan.layers):
            parts = await streams.saved(self.tasks, outputs, f"{save_folder(layer + 1)}/calibration")
            self.work.commit_save(Save(layer + 1, {"calibration": parts}))
            self._last_save = time.monotonic()
        return commit
