"""Streams of activations. A stream is a list of lanes, each of which arrives in its own time."""

from collections.abc import Awaitable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from rayquant.actors import stream_tasks
from rayquant.actors.messages import Lane, Result, Weights
from rayquant.actors.scheduler import Near
from rayquant.blueprint import Shard
from rayquant.calibration.rows import Row
from rayquant.events import Stage
from rayquant.formats.containers.safetensors import Part
from rayquant.pipeline.dispatch import Dispatcher

Stream = Sequence[Awaitable[Lane]]
_STREAMS_OF = {"nothing": [], "source": [0], "quantized": [1], "both": [0, 1]}


class Streams(NamedTuple):
    """The same rows in the source model and in the quantized one. A stream that nobody needs has no lanes."""

    source: Stream
    ours: Stream

    @classmethod
    def embedded(
        cls,
        tasks: Dispatcher,
        lanes: Sequence[range],
        shards: Sequence[Shard],
        rows: Sequence[Row],
        needed: str = "both",
    ) -> "Streams":
        """`needed` is what a method calibrates on."""
        wanted = _STREAMS_OF[needed]

        async def embed(lane: range) -> Result[None]:
            ids = [[np.stack([rows[row] for row in batch]) for batch in shards[number].batches] for number in lane]
            return await tasks.run(Stage("embedding"), stream_tasks.embed, ids, wanted, payloads=len(wanted), home=lane)

        async def take(lane: range, result: Awaitable[Result[None]], stream: int) -> Lane:
            return Lane(lane, (await result).payloads[wanted.index(stream)])

        results = [(lane, tasks.start(embed(lane))) for lane in lanes]
        return cls(*([tasks.start(take(*pair, stream)) for pair in results if stream in wanted] for stream in (0, 1)))

    @classmethod
    def restored(cls, tasks: Dispatcher, lanes: Sequence[range], parts: Mapping[str, Sequence[Part]]) -> "Streams":
        async def restore(lane: range, shards: Sequence[Part]) -> Lane:
            own, stage = [shards[number] for number in lane], Stage("restoring activations")
            return Lane(lane, (await tasks.run(stage, stream_tasks.restore, own, payloads=1, home=lane)).payloads[0])

        return cls(
            *([tasks.start(restore(lane, parts[name])) for lane in lanes if parts[name]] for name in cls._fields)
        )

    async def saved(self, tasks: Dispatcher, stem: str) -> dict[str, tuple[Part, ...]]:
        """For each stream, a part for each shard. The actors write them beside their other work."""

        async def save(name: str, pending: Awaitable[Lane]) -> list[Part]:
            lane, stage = await pending, Stage("saving activations")
            how = {"role": "storage", "home": Near(lane.activations.actor)}
            return (await tasks.run(stage, stream_tasks.save, f"{stem}-{name}", lane, **how)).receipt

        parts = {}
        for name, stream in self._asdict().items():
            lanes = await tasks.gathered(save(name, lane) for lane in stream)
            parts[name] = tuple(part for lane in lanes for part in lane)
        return parts

    def advanced(self, tasks: Dispatcher, layer: int, parts: tuple[Part, ...]) -> "Streams":
        """Behind a layer that is solved."""

        async def advance(pending: Awaitable[Lane], weights: Weights) -> Lane:
            lane, stage = await pending, Stage("advancing", layer)
            result = await tasks.run(stage, stream_tasks.advance, weights, lane, payloads=1, home=lane.shards)
            return Lane(lane.shards, result.payloads[0])

        return Streams(
            [tasks.start(advance(lane, Weights(layer))) for lane in self.source],
            [tasks.start(advance(lane, Weights(layer, parts))) for lane in self.ours],
        )

    def regrouped(self, tasks: Dispatcher, old: Sequence[range], new: Sequence[range]) -> "Streams":
        """The same shards in other lanes."""

        async def regroup(stream: Stream, shards: range) -> Lane:
            lanes = [await lane for lane, held in zip(stream, old, strict=True) if set(held) & set(shards)]
            result = await tasks.run(Stage("regrouping"), stream_tasks.regroup, shards, lanes, payloads=1, home=shards)
            return Lane(shards, result.payloads[0])

        return Streams(*([tasks.start(regroup(stream, shards)) for shards in new if stream] for stream in self))

    async def pairs(self) -> list[tuple[Lane, Lane | None]]:
        """Wait for every lane: ours, each with the source's."""
        source, ours = [await lane for lane in self.source], [await lane for lane in self.ours]
        return [(lane, twin) for lane, twin in zip_longest(ours, source) if lane]


async def payload_lane(lane: Awaitable[Lane], result: Awaitable[Result[Any]], payload: int) -> Lane:
    """The same shards as `lane`, as a task returned them."""
    return Lane((await lane).shards, (await result).payloads[payload])
