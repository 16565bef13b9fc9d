"""Tasks that make activations, take them through a layer, and save and restore them."""

import safetensors.torch
import torch
from torch import Tensor

from rayquant.actors.messages import Lane, Outcome, Weights
from rayquant.actors.worker import Activations, Batch, LaneRun, Worker
from rayquant.calibration.rows import Row
from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import is_finite
from rayquant.formats.tensor_files import Part
from rayquant.models.experts import expert_sums
from rayquant.models.patching import hidden_states
from rayquant.models.skeleton import installed


def embed(worker: Worker, shards: list[list[Row]]) -> Outcome[None]:
    """The source's embeddings and our model's. `shards` holds the ids of each batch, [rows, length]."""
    skeleton = worker.skeleton
    ids = [[torch.tensor(batch, device=worker.device) for batch in shard] for shard in shards]

    def embedded(tensors: dict[str, Tensor]) -> Activations:
        with installed(skeleton.model, tensors):
            return _checked([[Batch(batch, skeleton.embed(batch)) for batch in shard] for shard in ids])

    source, ours = worker.outer_tensors(skeleton.head_name)
    first = embedded(source)
    return Outcome(None, (first, first if ours is source else embedded(ours)))


def advance(worker: Worker, weights: Weights, lane: Lane) -> Outcome[None]:
    activations = layer_outputs(worker, weights, worker.lane_run(weights, lane))
    worker.forget(weights, lane)
    return Outcome(None, (activations,))


def layer_outputs(worker: Worker, weights: Weights, run: LaneRun) -> Activations:
    if worker.plan.layers[weights.layer].experts:
        sums = expert_sums([shard.expert_call() for shard in run.shards], worker.expert_groups(weights))
        outputs = [shard.outputs(total) for shard, total in zip(run.shards, sums, strict=True)]
    else:
        outputs = [shard.outputs() for shard in run.shards]
    return _checked(
        [
            [Batch(batch.ids, value) for batch, value in zip(shard, values, strict=True)]
            for shard, values in zip(run.activations, outputs, strict=True)
        ]
    )


def save(worker: Worker, stem: str, lane: Lane) -> Outcome[list[Part]]:
    """A file for each shard, so that a resume can form other lanes. A tuple is saved member by member."""
    parts = []
    for number, shard in zip(lane.shards, lane.activations.get(), strict=True):
        tensors = {}
        for index, (ids, value) in enumerate(shard):
            tensors[f"{index}.ids"] = ids
            if isinstance(value, tuple):
                tensors[f"{index}.length"] = torch.tensor(len(value))
                tensors |= {f"{index}.{place}": member for place, member in enumerate(value) if member is not None}
            else:
                tensors[f"{index}.value"] = value
        parts.append(worker.write(f"{stem}-{number:05d}", tensors))
    return Outcome(parts)


def restore(worker: Worker, parts: list[Part]) -> Outcome[None]:
    activations: Activations = []
    for part in parts:
        tensors = safetensors.torch.load(worker.work.read(part.file))
        activations.append([])
        for index in range(sum(key.endswith(".ids") for key in tensors)):
            members = tuple(tensors.get(f"{index}.{place}") for place in range(int(tensors.get(f"{index}.length", 0))))
            activations[-1].append(Batch(tensors[f"{index}.ids"], members or tensors[f"{index}.value"]))
    return Outcome(None, (activations,))


def _checked(activations: Activations) -> Activations:
    if not all(is_finite(hidden_states(batch.value)) for shard in activations for batch in shard):
        raise RayquantError("the activations hold NaN or infinite values.")
    return activations
