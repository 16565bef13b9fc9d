"""One run of `eval`."""

from collections import deque
from collections.abc import Awaitable

from rayquant.calibration.rows import Row, Sampling, read_rows
from rayquant.errors import RayquantError
from rayquant.events import Evaluation, LayerCheck, LayerDone, Notice, Started
from rayquant.job_plan import Plan
from rayquant.pipeline.activations import Activations
from rayquant.pipeline.comparison import compare_layer, compare_logits, scores_of
from rayquant.pipeline.dispatch import Dispatcher, drive
from rayquant.pipeline.planning.mlp_padding import widened, widths_of
from rayquant.pipeline.planning.model_info import (
    ModelInfo,
    checkpoint_of,
    matched_names,
    vocabulary_of,
    with_own_names,
)
from rayquant.pipeline.planning.partition import group_shards, plan_execution
from rayquant.pipeline.source import Source
from rayquant.settings import EvalSettings
from rayquant.tasks.task import Assignment, Executor, StoredModel
from rayquant.tasks.weight_store import QuantizedLayer

_DEFAULT_LENGTH = 512


def evaluate(source: Source, candidate: Source, settings: EvalSettings, executor: Executor) -> Evaluation:
    source = with_own_names(source)
    candidate = with_own_names(candidate)
    checkpoint = checkpoint_of(candidate)
    vocabulary = vocabulary_of(source)
    length = vocabulary.row_length(settings.seq_len, _DEFAULT_LENGTH)
    sampling = Sampling(samples=settings.samples, seq_len=length)
    rows, _ = read_rows(settings.text, vocabulary, sampling, notify=lambda remark: executor.listener(Notice(remark)))
    model_info = ModelInfo.of(source)
    if (source := widened(source, model_info, widths_of(candidate.config))).paddings:
        model_info = ModelInfo.of(source)
    try:
        names = matched_names(model_info.key_mapper, checkpoint, model_info.layers)
    except RayquantError as error:
        raise RayquantError(f"{candidate.folder} is not a checkpoint of {source.folder}: {error}") from None
    cluster = executor.cluster()
    execution = plan_execution(settings, cluster.hardware, cluster.threads, model_info, [len(row) for row in rows])
    plan = Plan(None, execution, model_info.dtype, model_info.layers, model_info.names, None)
    original = StoredModel(source.folder, source.entries, source.quantization, model_info.names, source.paddings)
    quantized = StoredModel(candidate.folder, candidate.entries, candidate.quantization, names)
    name = source.name_with(candidate.name_with())
    work = candidate.folder
    executor.assign(Assignment(plan, source.config, original, quantized, work, "config.json", name, source.trusted))
    return drive(executor, lambda tasks: _compare(tasks, plan, rows))


async def _compare(tasks: Dispatcher, plan: Plan, rows: list[Row]) -> Evaluation:
    tasks.listener(Started(len(plan.layers), 0))
    workers = tasks.executor.count("dense")
    activations = Activations.embedded(tasks, group_shards(plan.execution, workers), plan.execution.shards, rows)
    under_way: deque[Awaitable[LayerCheck]] = deque()
    checks = []
    for layer in range(len(plan.layers)):
        check, activations = compare_layer(tasks, QuantizedLayer(layer), activations)
        under_way.append(check)
        while under_way and (len(under_way) > workers or layer == len(plan.layers) - 1):
            checks.append(await under_way.popleft())
            tasks.listener(LayerDone(checks[-1].layer, 0, checks[-1]))
    scores = scores_of(await compare_logits(tasks, activations))
    if not scores:
        raise RayquantError("The text has no row of two or more tokens, so there is nothing to predict.")
    return Evaluation(scores, len(rows), tuple(checks))
