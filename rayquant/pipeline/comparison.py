"""Following the same rows through the source and through a quantized model, for `eval` and for a job's check rows."""

import math
from collections.abc import Awaitable, Sequence
from typing import Any

from rayquant.actors import check_tasks
from rayquant.actors.messages import Lane, LayerSums, Result, ScoreSums, Weights
from rayquant.events import LayerCheck, Scores, Stage
from rayquant.pipeline.dispatch import Dispatcher
from rayquant.pipeline.streams import Streams, payload_lane

_LARGEST_EXPONENT = 700.0


def compare_layer(tasks: Dispatcher, streams: Streams, weights: Weights) -> tuple[Awaitable[LayerCheck], Streams]:
    """Each lane goes on as soon as it is through, so different layers work on different lanes at the same time."""

    async def compare(source: Awaitable[Lane], ours: Awaitable[Lane]) -> Result[LayerSums]:
        stage, home = Stage("comparing with the source", weights.layer), ("comparison", weights.layer)
        return await tasks.run(
            stage, check_tasks.compare_layer, weights, await ours, await source, payloads=2, home=home
        )

    async def total() -> LayerCheck:
        sums = LayerSums(*_added(await tasks.gathered(results)))
        return LayerCheck(weights.layer, sums.error / sums.tokens, sums.agreeing / sums.slots if sums.slots else None)

    results = [tasks.start(compare(*pair)) for pair in zip(*streams, strict=True)]
    behind = (
        [tasks.start(payload_lane(*pair, payload)) for pair in zip(streams.ours, results, strict=True)]
        for payload in range(2)
    )
    return tasks.start(total()), Streams(*behind)


async def compare_logits(tasks: Dispatcher, streams: Streams) -> Scores | None:
    """None if no row has a token to predict."""
    stage = Stage("comparing logits")
    results = await tasks.gathered(
        tasks.run(stage, check_tasks.compare_logits, *pair) for pair in await streams.pairs()
    )
    sums = ScoreSums(*_added(results))
    if not (count := sums.predictions):
        return None
    ppl, source_ppl = (math.exp(min(loss / count, _LARGEST_EXPONENT)) for loss in (sums.loss, sums.source_loss))
    return Scores(sums.kl / count, ppl, source_ppl, sums.agreeing / count, count)


def _added(results: Sequence[Result[Any]]) -> list[Any]:
    return [sum(column) for column in zip(*(result.receipt for result in results), strict=True)]
