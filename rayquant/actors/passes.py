"""Passes of shards through a layer. An actor keeps some between tasks, for later tasks to go on with."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from rayquant.actors.messages import Lane, Weights
from rayquant.models.forward.partial import Layer, ShardRun
from rayquant.models.weights.loading import LoadedLayer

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


@dataclass
class _Held:
    """One layer of the source or of our model, the passes under way in it, and the last lane that was fetched."""

    loaded: LoadedLayer
    kept: dict[int, Pass] = field(default_factory=dict)
    inputs: dict[int, list[Batch]] = field(default_factory=dict)
    _bytes: dict[int, int] = field(default_factory=dict)

    def keep(self, number: int, one: Pass, room_bytes: int) -> None:
        """Whole while there is room. Then passes are made lean, which spares attention for several times the tokens."""
        self.kept[number] = one
        self._bytes[number] = one.run.held_bytes()
        for other in reversed(self.kept):
            if self._fits(room_bytes):
                return
            if not self.kept[other].run.is_lean:
                self.kept[other].run.make_lean()
                self._bytes[other] = self.kept[other].run.held_bytes()
        if not self._fits(room_bytes):
            del self.kept[number]

    def _fits(self, room_bytes: int) -> bool:
        return len(self.kept) == 1 or sum(self._bytes[number] for number in self.kept) <= room_bytes


class Passes:
    def __init__(self, worker: "Worker") -> None:
        self.worker = worker
        self._held: dict[bool, _Held] = {}

    def of(self, weights: Weights, lane: Lane, *, last_use: bool = False) -> Iterator[Pass]:
        """A pass for each shard. It is kept, or made smaller, once the caller asks for the next."""
        self.worker.shared.use_for(None)
        held = self._hold(weights)
        plan = self.worker.plan
        token_bytes = self.worker.skeleton.dtype.itemsize * max(layer.kept_values for layer in plan.layers)
        for number in lane.shards:
            if not (one := held.kept.pop(number, None)):
                if number not in held.inputs:
                    held.inputs.clear()
                    held.inputs.update(zip(lane.shards, lane.activations.get(), strict=True))
                one = self._start(held.loaded.layer, weights.layer, held.inputs[number])
            one.run.is_lean = False
            yield one
            if last_use:
                one.run.slim()
            else:
                held.keep(number, one, plan.execution.resident_tokens * token_bytes)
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
