"""What an actor holds for its tasks: a skeleton, its current layer, and passes that are part of the way through it."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from rayquant.actors import device as devices
from rayquant.actors.messages import Assignment, Lane, Outcome, Solved, StoredModel, Weights
from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import Checkpoint
from rayquant.formats.tensor_files import Part, read_headers
from rayquant.methods.problem import Method
from rayquant.methods.registry import METHODS
from rayquant.models.config import load_config
from rayquant.models.experts import ExpertGroup
from rayquant.models.layer_run import Layer, ShardRun
from rayquant.models.loading import LoadedLayer, WeightReader
from rayquant.models.skeleton import Skeleton, install
from rayquant.models.structure import LayerNames
from rayquant.plan import Recipe


class Batch(NamedTuple):
    ids: Tensor
    value: Any
    """All that the last layer returned."""


Activations = list[list[Batch]]
"""A lane's batches, by shard."""


def batch_pairs(left: Activations, right: Activations) -> list[tuple[Batch, Batch]]:
    return [pair for shards in zip(left, right, strict=True) for pair in zip(*shards, strict=True)]


class LaneRun(NamedTuple):
    activations: Activations
    shards: list[ShardRun]

    @property
    def tokens(self) -> int:
        return sum(batch.ids.numel() for shard in self.activations for batch in shard)


@dataclass
class _Held:
    """One layer of the source or of our model, and the lanes that are under way in it."""

    loaded: LoadedLayer
    lanes: dict[range, LaneRun] = field(default_factory=dict)


class Worker:
    def __init__(self, assignment: Assignment, device: torch.device, number: int) -> None:
        self.plan, self.work, self.device, self.number = assignment.plan, assignment.work, device, number
        self.source_folder, self._source, self._ours = assignment.source.folder, assignment.source, assignment.ours
        for folder in (self.source_folder, self.work):
            if not folder.names():
                raise RayquantError(f"a node cannot see {folder}, which all nodes must share.")
        self.model_dtype: torch.dtype = getattr(torch, self.plan.model_dtype)
        self.source = Checkpoint(assignment.source.entries)
        config = load_config(self.source_folder, assignment.config)
        self.skeleton = Skeleton(config, getattr(torch, self.plan.execution.compute_dtype), device)
        devices.allow_fast_products(self.skeleton.dtype)
        self.reader = WeightReader(self.skeleton, self.model_dtype)
        install(self.skeleton.model, self.outer_tensors(self.skeleton.embedding_name, self.skeleton.head_name)[0])
        self._held: dict[bool, _Held] = {}

    @property
    def recipe(self) -> Recipe:
        assert self.plan.recipe, "an evaluation has no recipe"
        return self.plan.recipe

    @property
    def method(self) -> Method:
        return METHODS[self.recipe.method]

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
        return Checkpoint({**self._ours.entries, **written}, self._ours.quantization)

    def names(self, weights: Weights) -> LayerNames:
        return (self._source if weights.parts is None else self._ours).names.layers[weights.layer]

    def outer_tensors(self, *without: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The source's and our model's tensors outside the layers, but for those of the modules `without`."""

        def read(model: StoredModel) -> dict[str, Tensor]:
            return self.reader.outer(Checkpoint(model.entries, model.quantization), model.names.outer, without)

        source = read(self._source)
        return source, source if self._ours.folder == self._source.folder else read(self._ours)

    def source_tensor(self, layer: int, name: str) -> Tensor:
        blank = self.skeleton.layers[layer].get_parameter(name)
        return self.reader.read_like(self.source, self.names(Weights(layer)).keys[name], blank)

    def expert_groups(self, weights: Weights, groups: list[range] | None = None) -> Iterator[ExpertGroup]:
        """Read the layer's experts a group at a time."""
        experts, names = self.plan.layers[weights.layer].experts, self.names(weights).experts
        assert experts and names
        checkpoint, module = self.checkpoint(weights), self.skeleton.layers[weights.layer].get_submodule(experts.module)
        for ids in groups or self.plan.expert_groups(weights.layer):
            yield self.reader.experts(checkpoint, names, module, ids)

    def lane_run(self, weights: Weights, lane: Lane) -> LaneRun:
        """The lane's passes through the layer, from where they stopped if there was room to keep them."""
        held = self._hold(weights)
        if lane.shards in held.lanes:
            return held.lanes[lane.shards]
        run = self._start(held.loaded.layer, weights.layer, lane)
        if not held.lanes or sum(r.tokens for r in (run, *held.lanes.values())) <= self.plan.execution.resident_tokens:
            held.lanes[lane.shards] = run
        return run

    def passing_run(self, weights: Weights, lane: Lane) -> LaneRun:
        """Fresh passes through a copy of the layer, which leave the one that this actor holds alone."""
        return self._start(self.fresh_layer(weights), weights.layer, lane)

    def fresh_layer(self, weights: Weights) -> Layer:
        loaded = LoadedLayer(self.reader, weights.layer, self.plan.layers[weights.layer])
        loaded.follow(self.checkpoint(weights), self.names(weights))
        return loaded.layer

    def forget(self, weights: Weights, lane: Lane) -> None:
        self._hold(weights).lanes.pop(lane.shards, None)

    def write(self, stem: str, tensors: Mapping[str, Tensor]) -> Part:
        # Copies, because safetensors refuses views that share memory.
        own = {key: t.contiguous().to("cpu", copy=True) for key, t in tensors.items()}
        return Part.write(self.work, stem, safetensors.torch.save(own))

    def _start(self, layer: Layer, index: int, lane: Lane) -> LaneRun:
        activations: Activations = lane.activations.get()
        calls = [[self.skeleton.call(index, *batch) for batch in shard] for shard in activations]
        return LaneRun(activations, [ShardRun(layer, shard) for shard in calls])

    def _hold(self, weights: Weights) -> _Held:
        is_source = weights.parts is None
        if is_source not in self._held or self._held[is_source].loaded.index != weights.layer:
            self._held[is_source] = _Held(LoadedLayer(self.reader, weights.layer, self.plan.layers[weights.layer]))
        held = self._held[is_source]
        if held.loaded.follow(self.checkpoint(weights), self.names(weights)):
            held.lanes.clear()
        return held
