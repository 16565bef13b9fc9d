"""Tasks that make activations, and take them through a layer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rayquant.calibration.rows import Row
from rayquant.errors import RayquantError
from rayquant.events import Stage
from rayquant.formats.checkpoint import first_not_finite
from rayquant.models.forward.experts import ExpertCall, ExpertGroup, expert_sums
from rayquant.models.forward.layer_state import hidden_states
from rayquant.models.hf.meta_model import installed
from rayquant.tasks.context import TaskContext
from rayquant.tasks.passes import Batch, Pass, ShardGroup
from rayquant.tasks.task import Task
from rayquant.tasks.weight_store import ModelLayer

# For each value of the experts' inputs: the float32 sum, and the layer's output.
_FINISHING_BYTES = 4 + 2


class Embeddings(NamedTuple):
    source: ShardGroup | None
    quantized: ShardGroup | None


@dataclass(frozen=True)
class Embed(Task[Embeddings]):
    numbers: range
    ids: Sequence[Sequence[Row]]
    """For each shard, those of each batch: [rows, length]."""
    for_source: bool
    for_quantized: bool

    @property
    def stage(self) -> Stage:
        return Stage("embedding")

    def run(self, context: TaskContext) -> Embeddings:
        meta_model = context.meta_model
        shard_ids = [[torch.tensor(batch, device=context.device) for batch in shard] for shard in self.ids]

        def embedded(non_layer_tensors: dict[str, Tensor]) -> ShardGroup:
            with installed(meta_model.model, non_layer_tensors):
                shards = [[Batch(ids, meta_model.embed(ids)) for ids in shard] for shard in shard_ids]
            return put_shards(context, self.numbers, shards)

        source = context.weights.source_non_layer(meta_model.head_name)
        return Embeddings(
            embedded(source) if self.for_source else None,
            embedded(context.weights.quantized_non_layer(source)) if self.for_quantized else None,
        )


@dataclass(frozen=True)
class Forward(Task[ShardGroup]):
    layer: ModelLayer
    inputs: ShardGroup

    @property
    def stage(self) -> Stage:
        return Stage("advancing", self.layer.index)

    def run(self, context: TaskContext) -> ShardGroup:
        finished = finish_passes(context, self.layer, context.passes.final(self.layer, self.inputs))
        return put_shards(context, self.inputs.numbers, finished.outputs)


class FinishedPasses(NamedTuple):
    outputs: list[list[Batch]]
    expert_calls: list[ExpertCall]
    """Of each shard, if the layer has routed experts."""


def finish_passes(context: TaskContext, layer: ModelLayer, passes: Iterable[Pass]) -> FinishedPasses:
    """All the shards wait at the routed experts, so that those are read only once."""
    if not context.plan.layers[layer.index].experts:
        return FinishedPasses([list(map(Batch, one.ids, one.run.outputs())) for one in passes], [])
    waiting = []
    calls = []
    for one in passes:
        waiting.append(one)
        calls.append(one.run.expert_call())
    if not calls:
        return FinishedPasses([], [])
    context.cache.trim(_FINISHING_BYTES * sum(call.hidden.numel() for call in calls))
    sums = expert_sums(calls, _within_budget(context, layer))
    outputs = []
    while waiting:
        # Each pass and its sum are freed as soon as its output is made.
        one = waiting.pop(0)
        outputs.append(list(map(Batch, one.ids, one.run.outputs(sums.pop(0)))))
    return FinishedPasses(outputs, calls)


def put_shards(context: TaskContext, numbers: range, shards: Sequence[list[Batch]]) -> ShardGroup:
    if first_not_finite([hidden_states(batch.state) for shard in shards for batch in shard]) is not None:
        raise RayquantError("the activations hold NaN or infinite values.")
    return ShardGroup(numbers, [context.put(shard, keep_on_device=True) for shard in shards])


def _within_budget(context: TaskContext, layer: ModelLayer) -> Iterator[ExpertGroup]:
    for group in context.weights.all_experts(layer):
        context.cache.trim()
        yield group
