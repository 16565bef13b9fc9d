"""What an actor holds for its tasks: a skeleton, its current layer, and passes that are part of the way through it."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from rayquant.actors import device as devices
from rayquant.actors.messages import Assignment, Lane, Outcome, Solved, Weights
from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import Checkpoint
from rayquant.formats.tensor_files import Part, read_headers
from rayquant.methods.registry import METHODS
from rayquant.models.config import load_config
from rayquant.models.experts import ExpertGroup
from rayquant.models.layer_run import Layer, ShardRun
from rayquant.models.loading import LoadedLayer, WeightReader
from rayquant.models.skeleton import Skeleton


class Batch(NamedTuple):
    ids: Tensor
    value: Any
    """All that the last layer returned."""


Activations = list[list[Batch]]
"""A lane's batches, by shard."""


class LaneRun(NamedTuple):
    activations: Activations
    shards: list[ShardRun]


class _Held:
    """One layer of the source or of the model being made, and the lanes that are under way in it."""

    def __init__(self, loaded: LoadedLayer) -> None:
        self.loaded = loaded
        self.lanes: dict[range, LaneRun] = {}


class Worker:
    def __init__(self, assignment: Assignment, device: torch.device, number: int) -> None:
        if not (assignment.source.has("config.json") and assignment.work.names()):
            raise RayquantError(f"a node cannot see {assignment.source} and {assignment.work}, which all must share.")
        self.plan, self.work, self.device, self.number = assignment.plan, assignment.work, device, number
        self.recipe, self.method = self.plan.recipe, METHODS[self.plan.recipe.method]
        self.model_dtype: torch.dtype = getattr(torch, self.plan.model_dtype)
        self.source = Checkpoint(assignment.entries)
        config = load_config(assignment.source, assignment.config)
        self.skeleton = Skeleton(config, getattr(torch, self.plan.execution.compute_dtype), device)
        self.reader = WeightReader(self.skeleton, self.model_dtype)
        self.reader.load_outer(self.source, self.plan.names.outer)
        self._held: dict[bool, _Held] = {}

    @torch.no_grad()
    def run(self, task: Callable[..., Outcome[Any]], arguments: tuple[Any, ...]) -> Outcome[Any]:
        started = time.perf_counter()
        devices.reset_peak_memory(self.device)
        outcome = task(self, *arguments)
        if not isinstance(solved := outcome.receipt, Solved):
            return outcome
        seconds = (time.perf_counter() - started) / max(1, len(solved.records))
        peak = devices.peak_memory(self.device)
        records = tuple(replace(r, seconds=seconds, peak_memory_bytes=peak, actor=self.number) for r in solved.records)
        return Outcome(replace(solved, records=records), outcome.payloads)

    def checkpoint(self, weights: Weights) -> Checkpoint:
        if weights.parts is None:
            return self.source
        written = read_headers(self.work, [part.file for part in weights.parts])
        return Checkpoint({**self.source.entries, **written}, self.plan.quantization_config)

    def source_tensor(self, layer: int, name: str) -> Tensor:
        blank = self.skeleton.layers[layer].get_parameter(name)
        return self.reader.read_like(self.source, self.plan.names.layers[layer].keys[name], blank)

    def expert_groups(self, weights: Weights, groups: list[range] | None = None) -> Iterator[ExpertGroup]:
        """Read the layer's experts a group at a time."""
        experts, names = self.plan.layers[weights.layer].experts, self.plan.names.layers[weights.layer].experts
        assert experts and names
        checkpoint, module = self.checkpoint(weights), self.skeleton.layers[weights.layer].get_submodule(experts.module)
        for ids in groups or self.plan.expert_groups(weights.layer):
            yield self.reader.experts(checkpoint, names, module, ids)

    def layer(self, weights: Weights) -> Layer:
        return self._hold(weights).loaded.layer

    def lane_run(self, weights: Weights, lane: Lane) -> LaneRun:
        """The lane's passes through the layer, from where they stopped if there was room to keep them."""
        held = self._hold(weights)
        if lane.shards in held.lanes:
            return held.lanes[lane.shards]
        activations: Activations = lane.activations.get()
        calls = [[self.skeleton.call(weights.layer, *batch) for batch in shard] for shard in activations]
        run = LaneRun(activations, [ShardRun(held.loaded.layer, shard) for shard in calls])
        kept = (batch for other in (run, *held.lanes.values()) for shard in other.activations for batch in shard)
        if not held.lanes or sum(batch.ids.numel() for batch in kept) <= self.plan.execution.resident_tokens:
            held.lanes[lane.shards] = run
        return run

    def forget(self, weights: Weights, lane: Lane) -> None:
        self._hold(weights).lanes.pop(lane.shards, None)

    def write(self, stem: str, tensors: Mapping[str, Tensor]) -> Part:
        # Copies, because safetensors refuses views that share memory.
        own = {key: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for key, t in tensors.items()}
        return Part.write(self.work, stem, safetensors.torch.save(own))

    def _hold(self, weights: Weights) -> _Held:
        is_source = weights.parts is None
        if is_source not in self._held or self._held[is_source].loaded.index != weights.layer:
            self._held[is_source] = _Held(LoadedLayer(self.reader, weights.layer, self.plan.layers[weights.layer]))
        held = self._held[is_source]
        held.loaded.follow(self.checkpoint(weights), self.plan.names.layers[weights.layer])
        return held
