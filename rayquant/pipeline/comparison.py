"""Following the same rows through the source and through a quantized model, for `eval` and for a job's check rows."""

import math
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

from rayquant.actors import check_tasks
from rayquant.actors.check_tasks import RowScore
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
        sums = LayerSums(*_added(result.receipt for result in await tasks.gathered(results)))
        return LayerCheck(weights.layer, sums.error / sums.tokens, sums.agreeing / sums.slots if sums.slots else None)

    results = [tasks.start(compare(*pair)) for pair in zip(*streams, strict=True)]
    behind = (
        [tasks.start(payload_lane(*pair, payload)) for pair in zip(streams.ours, results, strict=True)]
        for payload in range(2)
    )
    return tasks.start(total()), Streams(*behind)


async def compare_logits(tasks: Dispatcher, streams: Streams, keep_logprobs: bool = False) -> list[RowScore]:
    """In the order of the streams' shards and batches."""
    stage = Stage("comparing logits")
    results = await tasks.gathered(
        tasks.run(stage, check_tasks.compare_logits, *pair, keep_logprobs) for pair in await streams.pairs()
    )
    return [row for result in results for row in result.receipt]


def scores_of(rows: Sequence[RowScore]) -> Scores | None:
    """None if no row has a token to predict."""
    scored = [row.sums for row in rows if row.sums.predictions]
    if not scored:
        return None
    total = ScoreSums(*_added(scored))
    kl = total.kl / total.predictions
    return Scores(
        kl=kl,
        ppl=_perplexity(total.loss / total.predictions),
        source_ppl=_perplexity(total.source_loss / total.predictions),
        top1=total.agreeing / total.predictions,
        predictions=total.predictions,
        kl_error=_standard_error(scored, kl) if len(scored) > 1 else None,
        rows=len(scored),
    )


def _standard_error(rows: Sequence[ScoreSums], kl: float) -> float:
    """Of a mean over tokens, with rows as the clusters, since the tokens of a row are not independent."""
    spread = math.hypot(*(row.kl - kl * row.predictions for row in rows))
    return spread * math.sqrt(len(rows) / (len(rows) - 1)) / sum(row.predictions for row in rows)


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))


def _added(sums: Iterable[Sequence[Any]]) -> list[Any]:
    return [sum(column) for column in zip(*sums, strict=True)]
