"""Tasks that compare a quantized model with its source: a layer at a time, and then by their logits."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from rayquant.actors.messages import Lane, LayerSums, Outcome, ScoreSums, Weights
from rayquant.actors.passes import Batch, batch_pairs
from rayquant.actors.stream_tasks import finish
from rayquant.actors.worker import Worker
from rayquant.kernels.divergence import score_sums
from rayquant.models.skeleton import Skeleton, installed
from rayquant.models.state import by_token, hidden_states
from rayquant.runtime.rows import project_rows

# These bound the float32 logits that exist at once, on a CPU to what its cache holds.
POSITIONS, _WORDS = {"cpu": 256, "cuda": 2048}, {"cpu": 2048, "cuda": 32768}
# That of a vector which points the opposite way. A token with tiny hidden states could otherwise set the mean alone.
_WORST_TOKEN_ERROR = 2.0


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


def compare_logits(worker: Worker, lane: Lane, source: Lane) -> Outcome[ScoreSums]:
    """Both streams are behind the last layer. Every position that has a next token counts."""
    skeleton, step = worker.skeleton, POSITIONS[worker.device.type]
    ends = worker.outer_tensors(skeleton.embedding_name)
    sums, predictions = torch.zeros(4, dtype=torch.float64, device=worker.device), 0
    for pair in batch_pairs(source.activations.get(), lane.activations.get()):
        ids, heads = pair[0].ids, [_Head(skeleton, *own) for own in zip(ends, pair, strict=True)]
        for row, start in product(range(len(ids)), range(0, ids.shape[1] - 1, step)):
            span = slice(row, row + 1), slice(start, min(start + step, ids.shape[1] - 1))
            labels = ids[row, 1:][span[1]]
            sums += score_sums(zip(heads[0].logits(span), heads[1].logits(span), strict=True), labels)
            predictions += len(labels)
    return Outcome(ScoreSums(predictions, *sums.tolist()))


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
