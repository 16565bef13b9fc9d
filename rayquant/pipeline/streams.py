"""Streams of activations. A stream is a list of lanes, each of which arrives in its own time."""

from collections.abc import Awaitable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from rayquant.actors import stream_tasks
from rayquant.actors.messages import Lane, Outcome, Weights
from rayquant.calibration.rows import Row
from rayquant.events import Stage
from rayquant.formats.tensor_files import Part
from rayquant.pipeline.dispatch import Dispatcher, gathered
from rayquant.plan import Shard

Stream = Sequence[Awaitable[Lane]]


class Streams(NamedTuple):
    """The same rows in the source model and in the quantized one. A stream that nobody needs has no lanes."""

    source: Stream
    ours: Stream

    @classmethod
    def embedded(
        cls, tasks: Dispatcher, lanes: Sequence[range], shards: Sequence[Shard], rows: Sequence[Row]
    ) -> "Streams":
        async def embed(lane: range) -> Outcome[None]:
            ids = [[np.stack([rows[row] for row in batch]) for batch in shards[number].batches] for number in lane]
            return await tasks.run(Stage("embedding"), stream_tasks.embed, ids, payloads=2)

        async def take(lane: range, outcome: Awaitable[Outcome[None]], payload: int) -> Lane:
            return Lane(lane, (await outcome).payloads[payload])

        outcomes = [(lane, tasks.start(embed(lane))) for lane in lanes]
        return cls(*([tasks.start(take(*pair, payload)) for pair in outcomes] for payload in range(2)))

    @classmethod
    def restored(cls, tasks: Dispatcher, lanes: Sequence[range], parts: Mapping[str, Sequence[Part]]) -> "Streams":
        async def restore(lane: range, shards: Sequence[Part]) -> Lane:
            own = [shards[number] for number in lane]
            outcome = await tasks.run(Stage("restoring activations"), stream_tasks.restore, own, payloads=1)
            return Lane(lane, outcome.payloads[0])

        return cls(
            *([tasks.start(restore(lane, parts[name])) for lane in lanes if parts[name]] for name in cls._fields)
        )

    def only(self, needed: str) -> "Streams":
        """The streams that a method calibrates on."""
        return Streams(
            self.source if needed in ("source", "both") else [], self.ours if needed in ("quantized", "both") else []
        )

    async def saved(self, tasks: Dispatcher, stem: str) -> dict[str, tuple[Part, ...]]:
        """For each stream, a part for each shard."""
        stage, parts = Stage("saving activations"), {}
        for name, stream in self._asdict().items():
            lanes = await gathered(stream)
            outcomes = await gathered(tasks.run(stage, stream_tasks.save, f"{stem}-{name}", lane) for lane in lanes)
            parts[name] = tuple(part for outcome in outcomes for part in outcome.receipt)
        return parts

    def advanced(self, tasks: Dispatcher, layer: int, parts: tuple[Part, ...]) -> "Streams":
        """Behind a layer that is solved."""

        async def advance(pending: Awaitable[Lane], weights: Weights) -> Lane:
            lane, stage = await pending, Stage("advancing", layer)
            outcome = await tasks.run(stage, stream_tasks.advance, weights, lane, payloads=1, home=lane.shards)
            return Lane(lane.shards, outcome.payloads[0])

        return Streams(
            [tasks.start(advance(lane, Weights(layer))) for lane in self.source],
            [tasks.start(advance(lane, Weights(layer, parts))) for lane in self.ours],
        )

    async def pairs(self) -> list[tuple[Lane, Lane | None]]:
        """Wait for every lane: ours, each with the source's."""
        source = await gathered(self.source)
        return [(lane, twin) for lane, twin in zip_longest(await gathered(self.ours), source) if lane]


async def payload_lane(lane: Awaitable[Lane], outcome: Awaitable[Outcome[Any]], payload: int) -> Lane:
    """The same shards as `lane`, as a task returned them."""
    return Lane((await lane).shards, (await outcome).payloads[payload])
