"""Streams of activations. A stream is a list of lanes, each of which arrives in its own time."""

from collections.abc import Awaitable, Sequence

import numpy as np

from rayquant.actors import stream_tasks
from rayquant.actors.messages import Lane, Weights
from rayquant.calibration.rows import Row
from rayquant.events import Stage
from rayquant.formats.tensor_files import Part
from rayquant.pipeline.dispatch import Dispatcher, gathered
from rayquant.plan import Shard

Stream = Sequence[Awaitable[Lane]]


def embedded(tasks: Dispatcher, lanes: Sequence[range], shards: Sequence[Shard], rows: Sequence[Row]) -> Stream:
    async def embed(lane: range) -> Lane:
        ids = [[np.stack([rows[row] for row in batch]) for batch in shards[number].batches] for number in lane]
        outcome = await tasks.run(Stage("embedding"), stream_tasks.embed, ids, payloads=1)
        return Lane(lane, outcome.payloads[0])

    return [tasks.start(embed(lane)) for lane in lanes]


def advanced(tasks: Dispatcher, stream: Stream, weights: Weights) -> Stream:
    async def advance(pending: Awaitable[Lane]) -> Lane:
        lane, stage = await pending, Stage("advancing", weights.layer)
        outcome = await tasks.run(stage, stream_tasks.advance, weights, lane, payloads=1, home=lane.shards)
        return Lane(lane.shards, outcome.payloads[0])

    return [tasks.start(advance(pending)) for pending in stream]


async def saved(tasks: Dispatcher, stream: Stream, stem: str) -> tuple[Part, ...]:
    stage = Stage("saving activations")
    outcomes = await gathered(tasks.run(stage, stream_tasks.save, stem, lane) for lane in await gathered(stream))
    return tuple(part for outcome in outcomes for part in outcome.receipt)


def restored(tasks: Dispatcher, lanes: Sequence[range], parts: Sequence[Part]) -> Stream:
    async def restore(lane: range) -> Lane:
        own = [parts[number] for number in lane]
        outcome = await tasks.run(Stage("restoring activations"), stream_tasks.restore, own, payloads=1)
        return Lane(lane, outcome.payloads[0])

    return [tasks.start(restore(lane)) for lane in lanes]
