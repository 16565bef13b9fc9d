"""Tasks that save activations to the work directory, a file for each shard, and restore them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import safetensors.torch
import torch

from rayquant.events import Stage
from rayquant.formats.checkpoint import file_content
from rayquant.formats.containers.safetensors import Part
from rayquant.models.forward.layer_state import outline_of, rebuilt, tensors_in
from rayquant.tasks.context import TaskContext
from rayquant.tasks.parts import write_file
from rayquant.tasks.passes import Batch, ShardGroup
from rayquant.tasks.task import DamagedSave, Task


@dataclass(frozen=True)
class SaveActivations(Task[list[Part]]):
    stem: str
    group: ShardGroup

    role = "storage"

    @property
    def stage(self) -> Stage:
        return Stage("saving activations")

    def run(self, context: TaskContext) -> list[Part]:
        parts = []
        for number, shard in zip(self.group.numbers, self.group.shards, strict=True):
            batches = [tuple(batch) for batch in context.store.view(shard)]
            tensors = {str(place): tensor for place, tensor in enumerate(tensors_in(batches))}
            outline = json.dumps(outline_of(batches)).encode()
            tensors["outline"] = torch.tensor(list(outline), dtype=torch.uint8)
            parts.append(write_file(context, f"{self.stem}-{number:05d}", file_content(tensors)))
        return parts


@dataclass(frozen=True)
class RestoreActivations(Task[ShardGroup]):
    numbers: range
    parts: Sequence[Part]

    @property
    def stage(self) -> Stage:
        return Stage("restoring activations")

    def run(self, context: TaskContext) -> ShardGroup:
        return ShardGroup(self.numbers, [context.put(_restored(context, part)) for part in self.parts])


def _restored(context: TaskContext, part: Part) -> list[Batch]:
    work = context.assignment.work
    content = work.read(part.file) if work.has(part.file) else b""
    context.reader.count(len(content))
    if hashlib.sha256(content).hexdigest() != part.sha256:
        raise DamagedSave(f"{part.file} is damaged.")
    tensors = safetensors.torch.load(content)
    outline = json.loads(bytes(tensors.pop("outline").tolist()))
    in_order = (tensors[str(place)] for place in range(len(tensors)))
    return [Batch(*batch) for batch in rebuilt(outline, in_order)]
