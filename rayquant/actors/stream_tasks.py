"""Tasks that make activations, take them through a layer, regroup them, and save and restore them."""

import hashlib
import json
from collections.abc import Iterable, Sequence

import safetensors.torch
import torch
from torch import Tensor

from rayquant.actors.messages import DamagedSave, Lane, Outcome, Weights
from rayquant.actors.passes import Activations, Batch, Pass
from rayquant.actors.worker import Worker
from rayquant.calibration.rows import Row
from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import file_content, is_finite
from rayquant.formats.containers.safetensors import Part
from rayquant.models.forward.experts import ExpertCall, expert_sums
from rayquant.models.forward.layer_state import hidden_states, outline_of, rebuilt, tensors_in
from rayquant.models.hf.meta_model import installed


def embed(worker: Worker, shards: list[list[Row]], streams: Sequence[int]) -> Outcome[None]:
    """The source's embeddings (stream 0) or our model's (1). `shards` holds the ids of each batch, [rows, length]."""
    skeleton = worker.skeleton
    ids = [[torch.tensor(batch, device=worker.device) for batch in shard] for shard in shards]

    def embedded(tensors: dict[str, Tensor]) -> Activations:
        with installed(skeleton.model, tensors):
            return _checked([[Batch(batch, skeleton.embed(batch)) for batch in shard] for shard in ids])

    tensors = worker.outer_tensors(skeleton.head_name)
    return Outcome(None, (embedded(tensors[stream]) for stream in streams))


def advance(worker: Worker, weights: Weights, lane: Lane) -> Outcome[None]:
    return Outcome(None, (finish(worker, weights, worker.passes.of(weights, lane, last_use=True))[0],))


def finish(worker: Worker, weights: Weights, passes: Iterable[Pass]) -> tuple[Activations, list[ExpertCall]]:
    """The layer's outputs, and each shard's call of the experts. Those are read once for all the shards."""
    if not worker.plan.layers[weights.layer].experts:
        return _checked([list(map(Batch, one.ids, one.run.outputs())) for one in passes]), []
    waiting = [(one, one.run.expert_call()) for one in passes]
    calls, outputs = [call for _, call in waiting], []
    sums = expert_sums(calls, worker.expert_groups(weights) if calls else ())
    while waiting:
        one, _ = waiting.pop(0)
        outputs.append(list(map(Batch, one.ids, one.run.outputs(sums.pop(0)))))
    return _checked(outputs), calls


def regroup(worker: Worker, shards: range, lanes: Sequence[Lane]) -> Outcome[None]:
    held = (pair for lane in lanes for pair in zip(lane.shards, lane.activations.view(), strict=True))
    return Outcome(None, ([batches for number, batches in held if number in shards],))


def save(worker: Worker, stem: str, lane: Lane) -> Outcome[list[Part]]:
    """A file for each shard, so that a resume can form other lanes."""
    parts = []
    for number, shard in zip(lane.shards, lane.activations.view(), strict=True):
        batches = [tuple(batch) for batch in shard]
        tensors = {str(place): tensor for place, tensor in enumerate(tensors_in(batches))}
        tensors["outline"] = torch.tensor(list(json.dumps(outline_of(batches)).encode()), dtype=torch.uint8)
        parts.append(worker.write(f"{stem}-{number:05d}", file_content(tensors)))
    return Outcome(parts)


def restore(worker: Worker, parts: list[Part]) -> Outcome[None]:
    activations: Activations = []
    for part in parts:
        content = worker.work.read(part.file) if worker.work.has(part.file) else b""
        worker.reader.count(len(content))
        if hashlib.sha256(content).hexdigest() != part.sha256:
            raise DamagedSave(f"{part.file} is damaged.")
        tensors = safetensors.torch.load(content)
        outline = json.loads(bytes(tensors.pop("outline").tolist()))
        batches = rebuilt(outline, iter([tensors[str(place)] for place in range(len(tensors))]))
        activations.append([Batch(*batch) for batch in batches])
    return Outcome(None, (activations,))


def _checked(activations: Activations) -> Activations:
    if not all(is_finite(hidden_states(batch.value)) for shard in activations for batch in shard):
        raise RayquantError("the activations hold NaN or infinite values.")
    return activations
