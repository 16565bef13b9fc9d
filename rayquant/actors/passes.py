"""Passes of shards through a layer. An actor keeps some between tasks, for later tasks to go on with."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from rayquant.actors.messages import Lane, Weights
from rayquant.models.layer_run import Layer, ShardRun
from rayquant.models.loading import LoadedLayer

if TYPE_CHECKING:
    from rayquant.actors.worker import Worker


class Batch(NamedTuple):
    ids: Tensor
    value: Any
    """The state behind the last layer."""


Activations = list[list[Batch]]
"""A lane's batches, by shard."""


def batch_pairs(left: Activations, right: Activations) -> list[tuple[Batch, Batch]]:
    return [pair for shards in zip(left, right, strict=True) for pair in zip(*shards, strict=True)]


class Pass(NamedTuple):
    ids: list[Tensor]
    """Of each batch."""
    run: ShardRun

    @property
    def tokens(self) -> int:
        return sum(ids.numel() for ids in self.ids)


@dataclass
class _Held:
    """One layer of the source or of our model, the passes under way in it, and the last lane that was fetched."""

    loaded: LoadedLayer
    kept: dict[int, Pass] = field(default_factory=dict)
    inputs: dict[int, list[Batch]] = field(default_factory=dict)


class Passes:
    def __init__(self, worker: "Worker") -> None:
        self.worker = worker
        self._held: dict[bool, _Held] = {}

    def of(self, weights: Weights, lane: Lane, *, last_use: bool = False) -> Iterator[Pass]:
        """A pass for each shard. One that is not kept is slimmed once the caller asks for the next."""
        held, room = self._hold(weights), self.worker.plan.execution.resident_tokens
        for number in lane.shards:
            if not (one := held.kept.pop(number, None)):
                if number not in held.inputs:
                    held.inputs.clear()
                    held.inputs.update(zip(lane.shards, lane.activations.get(), strict=True))
                one = self._start(held.loaded.layer, weights.layer, held.inputs[number])
            yield one
            if last_use or (held.kept and sum(other.tokens for other in (one, *held.kept.values())) > room):
                one.run.slim()
            else:
                held.kept[number] = one
        if last_use:
            held.inputs.clear()

    def aside(self, weights: Weights, lane: Lane) -> Iterator[Pass]:
        """Fresh passes through a copy of the layer, which leave the one that this actor holds alone."""
        layer = self.worker.load(weights)[0].layer
        for batches in lane.activations.get():
            yield (one := self._start(layer, weights.layer, batches))
            one.run.slim()

    def _start(self, layer: Layer, index: int, batches: list[Batch]) -> Pass:
        calls = [self.worker.skeleton.call(index, *batch) for batch in batches]
        return Pass([batch.ids for batch in batches], ShardRun(layer, calls))

    def _hold(self, weights: Weights) -> _Held:
        is_source = weights.parts is None
        held = self._held.pop(is_source, None)
        if held and held.loaded.index == weights.layer:
            if self.worker.load(weights, into=held.loaded)[1]:
                held.kept.clear()
        else:
            del held
            self.worker.read_layers_ahead(weights.layer)
            held = _Held(self.worker.load(weights)[0])
        self._held[is_source] = held
        return held
