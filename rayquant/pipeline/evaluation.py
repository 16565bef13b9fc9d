"""One run of `eval`."""

from collections import deque
from collections.abc import Awaitable
from pathlib import Path

from rayquant.actors.messages import Assignment, StoredModel, Weights
from rayquant.actors.pool import Pool
from rayquant.calibration.rows import Row, read_rows
from rayquant.errors import RayquantError
from rayquant.events import Evaluation, LayerCheck, LayerDone, Listener, Started
from rayquant.formats.checkpoint import Checkpoint
from rayquant.formats.registry import FORMATS
from rayquant.pipeline.comparison import compare_layer, compare_logits
from rayquant.pipeline.dispatch import Dispatcher, drive
from rayquant.pipeline.model_facts import ModelFacts, vocabulary_of
from rayquant.pipeline.sizing import cut_lanes, plan_execution
from rayquant.pipeline.source import Source
from rayquant.pipeline.streams import Streams
from rayquant.plan import Plan
from rayquant.settings import EvalSettings

_DEFAULT_LENGTH = 512


def evaluate(source: Source, candidate: Source, settings: EvalSettings, pool: Pool, listener: Listener) -> Evaluation:
    quantization = candidate.quantization
    if quantization and (kind := quantization.get("quant_method")) not in FORMATS:
        raise RayquantError(f"{candidate.folder} has the format {kind}, and only {', '.join(FORMATS)} are read.")
    vocabulary = vocabulary_of(source)
    length = vocabulary.row_length(settings.seq_len, _DEFAULT_LENGTH)
    rows = read_rows(Path(settings.text), vocabulary, settings.samples, length).calibration
    facts = ModelFacts.of(source)
    try:
        names = facts.namer.match(Checkpoint(candidate.entries, quantization), facts.layers)
    except RayquantError as error:
        raise RayquantError(f"{candidate.folder} is not a checkpoint of {source.folder}: {error}") from None
    execution = plan_execution(settings, pool.hardware(), pool.threads, facts, [len(row) for row in rows])
    plan = Plan(None, execution, facts.dtype, facts.layers, facts.names, None)
    models = (
        StoredModel(source.folder, source.entries, None, facts.names),
        StoredModel(candidate.folder, candidate.entries, quantization, names),
    )
    pool.assign(Assignment(plan, source.config, *models, work=candidate.folder))
    listener(Started(len(plan.layers), 0))
    return drive(pool, listener, lambda tasks: _compare(tasks, plan, rows))


async def _compare(tasks: Dispatcher, plan: Plan, rows: list[Row]) -> Evaluation:
    streams = Streams.embedded(tasks, cut_lanes(plan.execution, tasks.pool.size), plan.execution.shards, rows)
    under_way: deque[Awaitable[LayerCheck]] = deque()
    checks = []
    for layer in range(len(plan.layers)):
        check, streams = compare_layer(tasks, streams, Weights(layer, ()))
        under_way.append(check)
        while under_way and (len(under_way) > tasks.pool.size or layer == len(plan.layers) - 1):
            checks.append(await under_way.popleft())
            tasks.listener(LayerDone(checks[-1].layer, 0, checks[-1]))
    if not (scores := await compare_logits(tasks, streams)):
        raise RayquantError("The text has no row of two or more tokens, so there is nothing to predict.")
    return Evaluation(scores, len(rows), tuple(checks))
