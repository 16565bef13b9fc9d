"""Tasks that compare a quantized model with its source: a layer at a time, and then by their logits."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rayquant.actors.messages import Lane, LayerSums, Outcome, ScoreSums, Weights
from rayquant.actors.passes import Batch, batch_pairs
from rayquant.actors.stream_tasks import finish
from rayquant.actors.worker import Worker
from rayquant.kernels.divergence import token_scores
from rayquant.models.forward.layer_state import by_token, hidden_states
from rayquant.models.hf.meta_model import Skeleton, installed
from rayquant.runtime.rows import project_rows

# These bound the float32 logits that exist at once, on a CPU to what its cache holds.
POSITIONS, _WORDS = {"cpu": 256, "cuda": 2048}, {"cpu": 2048, "cuda": 32768}
# That of a vector which points the opposite way. A token with tiny hidden states could otherwise set the mean alone.
_WORST_TOKEN_ERROR = 2.0


class RowScore(NamedTuple):
    sums: ScoreSums
    logprobs: tuple[float, ...]
    """That the quantized model gives each next token, if they were asked for."""


def compare_layer(worker: Worker, weights: Weights, lane: Lane, source: Lane) -> Outcome[LayerSums]:
    """Take both streams through the layer, beside whatever calibration has under way on this actor."""
    (wanted, source_calls), (found, calls) = (
        finish(worker, one, worker.passes.aside(one, rows))
        for one, rows in ((Weights(weights.layer), source), (weights, lane))
    )
    errors = torch.cat([_token_errors(*pair) for pair in batch_pairs(wanted, found)])
    # For each of the source's choices of an expert, whether ours include it.
    same = [(a.chosen[:, :, None] == b.chosen[:, None]).any(-1) for a, b in zip(source_calls, calls, strict=True)]
    slots, agreeing = sum(shard.numel() for shard in same), sum(int(shard.sum()) for shard in same)
    return Outcome(LayerSums(len(errors), float(errors.sum()), slots, agreeing), (wanted, found))


def compare_logits(worker: Worker, lane: Lane, source: Lane, keep_logprobs: bool) -> Outcome[list[RowScore]]:
    """Both streams are behind the last layer. The rows are in the order of their shards and batches."""
    ends = worker.outer_tensors(worker.skeleton.embedding_name)
    rows = []
    for pair in batch_pairs(source.activations.get(), lane.activations.get()):
        heads = [_Head(worker.skeleton, *own) for own in zip(ends, pair, strict=True)]
        for row, ids in enumerate(pair[0].ids):
            scores = _row_scores(heads, row, ids).cpu()
            logprobs = tuple(scores[1].neg().tolist()) if keep_logprobs else ()
            rows.append(RowScore(ScoreSums(scores.shape[1], *scores.sum(-1).tolist()), logprobs))
    return Outcome(rows)


def _row_scores(heads: list["_Head"], row: int, ids: Tensor) -> Tensor:
    """The `token_scores` of every position that has a next token."""
    step = POSITIONS[ids.device.type]
    labels = ids[1:]
    scores = torch.empty(4, len(labels), dtype=torch.float64, device=ids.device)
    for start in range(0, len(labels), step):
        positions = slice(start, min(start + step, len(labels)))
        source, ours = (head.logits((slice(row, row + 1), positions)) for head in heads)
        scores[:, positions] = token_scores(zip(source, ours, strict=True), labels[positions])
    return scores


class _Head:
    """One model's logits for a batch. `tensors` are its weights outside the layers."""

    def __init__(self, skeleton: Skeleton, tensors: dict[str, Tensor], batch: Batch) -> None:
        self.skeleton, self.tensors, self.batch = skeleton, tensors, batch
        with installed(skeleton.model, tensors):
            self.states = skeleton.plain_head_inputs(*batch)

    def logits(self, span: tuple[slice, slice]) -> Iterator[Tensor]:
        """In slices of the vocabulary, unless the family does more to them than project."""
        skeleton, step = self.skeleton, _WORDS[self.skeleton.device.type]
        words = len(skeleton.head.weight)
        for start in range(0, words, words if self.states is None else step):
            with installed(skeleton.model, self.tensors):
                if self.states is None:
                    logits = skeleton.logits(*self.batch, span)[0]
                else:
                    logits = project_rows(skeleton.head, self.states[span][0], start, min(start + step, words))
            yield logits


def _token_errors(source: Batch, ours: Batch) -> Tensor:
    """Token by token, since a few tokens' huge activations would otherwise be all that is measured."""
    wanted, found = (by_token(hidden_states(batch.value), batch.ids).double() for batch in (source, ours))
    errors: Tensor = (found - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)
    return errors.clamp_(max=_WORST_TOKEN_ERROR)
