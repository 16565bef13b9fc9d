"""Tasks that compare a quantized model with its source: a layer at a time, and then by their logits."""

import torch
from torch import Tensor

from rayquant.actors.messages import Lane, LayerSums, Outcome, ScoreSums, Weights
from rayquant.actors.passes import Batch, batch_pairs
from rayquant.actors.stream_tasks import finish
from rayquant.actors.worker import Worker
from rayquant.models.skeleton import installed
from rayquant.models.state import by_token, hidden_states

# Bounds the float32 logits that exist at once.
POSITIONS = {"cpu": 256, "cuda": 2048}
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
        ids = pair[0].ids
        for row in range(len(ids)):
            for start in range(0, ids.shape[1] - 1, step):
                span = slice(row, row + 1), slice(start, min(start + step, ids.shape[1] - 1))
                logits = []
                for batch, tensors in zip(pair, ends, strict=True):
                    with installed(skeleton.model, tensors):
                        logits.append(skeleton.logits(ids, batch.value, span)[0])
                labels = ids[row, 1:][span[1]]
                sums += _scores(logits[0], logits[1], labels)
                predictions += len(labels)
    return Outcome(ScoreSums(predictions, *sums.tolist()))


def _token_errors(source: Batch, ours: Batch) -> Tensor:
    """Token by token, since a few tokens' huge activations would otherwise be all that is measured."""
    wanted, found = (by_token(hidden_states(batch.value), batch.ids).double() for batch in (source, ours))
    errors: Tensor = (found - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)
    return errors.clamp_(max=_WORST_TOKEN_ERROR)


def _scores(source_logits: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    wanted, found = (values.log_softmax(-1, dtype=torch.float32) for values in (source_logits, logits))
    losses = [-values.gather(1, labels[:, None]).sum() for values in (found, wanted)]
    agreeing = (wanted.max(-1).indices == found.max(-1).indices).sum()
    kl = -found.sub_(wanted).mul_(wanted.exp_()).sum()
    return torch.stack([kl, *losses, agreeing])
