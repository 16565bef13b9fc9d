"""Tasks that make activations, take them through a layer, regroup them, and save and restore them."""

import hashlib
from collections.abc import Iterable, Sequence

import safetensors.torch
import torch
from torch import Tensor

from rayquant.actors.messages import DamagedSave, Lane, Outcome, Weights
from rayquant.actors.passes import Activations, Batch, Pass
from rayquant.actors.worker import Worker
from rayquant.calibration.rows import Row
from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import is_finite
from rayquant.formats.tensor_files import Part
from rayquant.models.experts import ExpertCall, expert_sums
from rayquant.models.patching import hidden_states
from rayquant.models.skeleton import installed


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
    sums = expert_sums(calls, worker.expert_groups(weights))
    while waiting:
        one, _ = waiting.pop(0)
        outputs.append(list(map(Batch, one.ids, one.run.outputs(sums.pop(0)))))
    return _checked(outputs), calls


def regroup(worker: Worker, shards: range, lanes: Sequence[Lane]) -> Outcome[None]:
    held = (pair for lane in lanes for pair in zip(lane.shards, lane.activations.get(), strict=True))
    return Outcome(None, ([batches for number, batches in held if number in shards],))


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
        content = worker.work.read(part.file) if worker.work.has(part.file) else b""
        worker.reader.count(len(content))
        if hashlib.sha256(content).hexdigest() != part.sha256:
            raise DamagedSave(f"{part.file} is damaged.")
        tensors = safetensors.torch.load(content)
        activations.append([])
        for index in range(sum(key.endswith(".ids") for key in tensors)):
            members = tuple(tensors.get(f"{index}.{place}") for place in range(int(tensors.get(f"{index}.length", 0))))
            activations[-1].append(Batch(tensors[f"{index}.ids"], members or tensors[f"{index}.value"]))
    return Outcome(None, (activations,))


def _checked(activations: Activations) -> Activations:
    if not all(is_finite(hidden_states(batch.value)) for shard in activations for batch in shard):
        raise RayquantError("the activations hold NaN or infinite values.")
    return activations
