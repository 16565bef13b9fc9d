"""Tasks that compare a quantized model with its source: a layer at a time, and then by their logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from rayquant.events import Stage
from rayquant.kernels.divergence import relative_errors, token_scores
from rayquant.kernels.tile_sizes import tile_sizes
from rayquant.models.forward.experts import ExpertCall
from rayquant.models.forward.layer_state import by_token, hidden_states
from rayquant.models.hf.meta_model import MetaModel, installed
from rayquant.runtime.rows import project_rows
from rayquant.tasks.context import TaskContext
from rayquant.tasks.forward import finish_passes, put_shards
from rayquant.tasks.passes import Batch, ShardGroup
from rayquant.tasks.task import Task
from rayquant.tasks.weight_store import QuantizedLayer, SourceLayer


class LayerComparison(NamedTuple):
    source: ShardGroup
    quantized: ShardGroup
    tokens: int
    error_sum: float
    choices: int
    """Of an expert for a token, by the source."""
    agreeing_choices: int


@dataclass(frozen=True)
class CompareLayer(Task[LayerComparison]):
    layer: QuantizedLayer
    source_inputs: ShardGroup
    inputs: ShardGroup

    @property
    def stage(self) -> Stage:
        return Stage("comparing with the source", self.layer.index)

    def run(self, context: TaskContext) -> LayerComparison:
        source_layer = SourceLayer(self.layer.index)
        source = finish_passes(context, source_layer, context.passes.separate(source_layer, self.source_inputs))
        quantized = finish_passes(context, self.layer, context.passes.separate(self.layer, self.inputs))
        batches = zip(chain(*source.outputs), chain(*quantized.outputs), strict=True)
        errors = torch.cat([relative_errors(*map(_hidden_rows, pair)) for pair in batches])
        agreements = list(map(_agreements, source.expert_calls, quantized.expert_calls))
        return LayerComparison(
            put_shards(context, self.inputs.numbers, source.outputs),
            put_shards(context, self.inputs.numbers, quantized.outputs),
            tokens=len(errors),
            error_sum=float(errors.sum()),
            choices=sum(shard.numel() for shard in agreements),
            agreeing_choices=sum(int(shard.sum()) for shard in agreements),
        )


class RowScore(NamedTuple):
    """Sums over a row's predictions."""

    predictions: int
    kl: float
    loss: float
    source_loss: float
    agreeing: float
    logprobs: tuple[float, ...]
    """That the quantized model gives each next token, if they were asked for."""


@dataclass(frozen=True)
class CompareLogits(Task[list[RowScore]]):
    """Behind the last layer. The rows are in the order of their shards and batches."""

    source_inputs: ShardGroup
    inputs: ShardGroup
    keep_logprobs: bool

    @property
    def stage(self) -> Stage:
        return Stage("comparing logits")

    def run(self, context: TaskContext) -> list[RowScore]:
        source_non_layer = context.weights.source_non_layer(context.meta_model.embedding_name)
        quantized_non_layer = context.weights.quantized_non_layer(source_non_layer)
        rows = []
        for source_batch, batch in batch_pairs(context, [self.source_inputs], [self.inputs]):
            source = _Head(context.meta_model, source_non_layer, source_batch)
            quantized = _Head(context.meta_model, quantized_non_layer, batch)
            for row, ids in enumerate(batch.ids):
                scores = _row_scores(source, quantized, row, ids).cpu()
                kl, loss, source_loss, agreeing = scores.sum(-1).tolist()
                logprobs = tuple(scores[1].neg().tolist()) if self.keep_logprobs else ()
                rows.append(RowScore(scores.shape[1], kl, loss, source_loss, agreeing, logprobs))
        return rows


def batch_pairs(
    context: TaskContext, source: Sequence[ShardGroup], quantized: Sequence[ShardGroup]
) -> Iterator[tuple[Batch, Batch]]:
    def batches(groups: Sequence[ShardGroup]) -> Iterator[Batch]:
        return (batch for group in groups for shard in group.shards for batch in context.store.get(shard))

    return zip(batches(source), batches(quantized), strict=True)


class _Head:
    """One model's logits for a batch. `tensors` are its weights outside the layers."""

    def __init__(self, meta_model: MetaModel, tensors: dict[str, Tensor], batch: Batch) -> None:
        self._meta_model = meta_model
        self._tensors = tensors
        self._batch = batch
        with installed(meta_model.model, tensors):
            self._states = meta_model.plain_head_inputs(*batch)

    def logits(self, span: tuple[slice, slice]) -> Iterator[Tensor]:
        """In slices of the vocabulary, unless the family does more to them than project."""
        meta_model = self._meta_model
        words = len(meta_model.head.weight)
        step = words if self._states is None else tile_sizes(meta_model.device.type).logit_words
        for start in range(0, words, step):
            with installed(meta_model.model, self._tensors):
                if self._states is None:
                    logits = meta_model.logits(*self._batch, span)[0]
                else:
                    logits = project_rows(meta_model.head, self._states[span][0], start, min(start + step, words))
            yield logits


def _row_scores(source: _Head, quantized: _Head, row: int, ids: Tensor) -> Tensor:
    """The `token_scores` of every position that has a next token."""
    step = tile_sizes(ids.device.type).logit_positions
    labels = ids[1:]
    scores = torch.empty(4, len(labels), dtype=torch.float64, device=ids.device)
    for start in range(0, len(labels), step):
        positions = slice(start, min(start + step, len(labels)))
        span = slice(row, row + 1), positions
        slices = zip(source.logits(span), quantized.logits(span), strict=True)
        scores[:, positions] = token_scores(slices, labels[positions])
    return scores


def _hidden_rows(batch: Batch) -> Tensor:
    return by_token(hidden_states(batch.state), batch.ids)


def _agreements(source: ExpertCall, quantized: ExpertCall) -> Tensor:
    """For each of the source's choices of an expert, whether the quantized model makes it too."""
    return (source.chosen[:, :, None] == quantized.chosen[:, None]).any(-1)
