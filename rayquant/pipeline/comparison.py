"""Following the same rows through the source and a quantized model, for `eval` and for a job's held-out set."""

import math
from collections.abc import Awaitable, Hashable, Sequence

from rayquant.events import LayerCheck, Scores
from rayquant.pipeline.activations import Activations, groups_in
from rayquant.pipeline.dispatch import Dispatcher
from rayquant.tasks.compare import CompareLayer, CompareLogits, LayerComparison, RowScore
from rayquant.tasks.passes import ShardGroup
from rayquant.tasks.weight_store import QuantizedLayer

_LARGEST_EXPONENT = 700.0


def compare_layer(
    tasks: Dispatcher, layer: QuantizedLayer, inputs: Activations, home: Hashable | None = None
) -> tuple[Awaitable[LayerCheck], Activations]:
    """Each shard group goes on as soon as it is through, so different layers work on different ones at once."""

    async def compare(source: Awaitable[ShardGroup], quantized: Awaitable[ShardGroup]) -> LayerComparison:
        task = CompareLayer(layer, await source, await quantized)
        return await tasks.run(task, home or ("comparison", layer.index))

    async def total() -> LayerCheck:
        groups = await tasks.gathered(comparisons)
        error = sum(group.error_sum for group in groups) / sum(group.tokens for group in groups)
        choices = sum(group.choices for group in groups)
        agreement = sum(group.agreeing_choices for group in groups) / choices if choices else None
        return LayerCheck(layer.index, error, agreement)

    comparisons = [tasks.start(compare(*pair)) for pair in zip(inputs.source, inputs.quantized, strict=True)]
    outputs = Activations(
        groups_in(tasks, comparisons, lambda comparison: comparison.source),
        groups_in(tasks, comparisons, lambda comparison: comparison.quantized),
    )
    return tasks.start(total()), outputs


async def compare_logits(tasks: Dispatcher, inputs: Activations, keep_logprobs: bool = False) -> list[RowScore]:
    """In the order of the shards and their batches."""
    pairs = zip(await tasks.gathered(inputs.source), await tasks.gathered(inputs.quantized), strict=True)
    groups = await tasks.gathered(tasks.run(CompareLogits(*pair, keep_logprobs)) for pair in pairs)
    return [row for rows in groups for row in rows]


def scores_of(rows: Sequence[RowScore]) -> Scores | None:
    """None if no row has a token to predict."""
    scored = [row for row in rows if row.predictions]
    if not scored:
        return None
    predictions = sum(row.predictions for row in scored)
    kl = sum(row.kl for row in scored) / predictions
    return Scores(
        kl=kl,
        ppl=_perplexity(sum(row.loss for row in scored) / predictions),
        source_ppl=_perplexity(sum(row.source_loss for row in scored) / predictions),
        top1=sum(row.agreeing for row in scored) / predictions,
        predictions=predictions,
        kl_error=_standard_error(scored, kl) if len(scored) > 1 else None,
        rows=len(scored),
    )


def _standard_error(rows: Sequence[RowScore], kl: float) -> float:
    """Of a mean over tokens, with rows as the clusters, since the tokens of a row are not independent."""
    spread = math.hypot(*(row.kl - kl * row.predictions for row in rows))
    return spread * math.sqrt(len(rows) / (len(rows) - 1)) / sum(row.predictions for row in rows)


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))
