"""How long the rest of a job will take."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from rayquant.events import Event, LayerDone, Started, TaskDone


class Eta:
    """Estimates from the layers that this run has committed. Without `layer_weights`, all layers count the same."""

    def __init__(self, is_pipelined: bool, layer_weights: Sequence[int] = ()) -> None:
        self._is_pipelined = is_pipelined
        self._layer_weights = layer_weights
        self._task_seconds: defaultdict[int, float] = defaultdict(float)
        self._actors: set[int] = set()
        self._committed = range(0)
        self._began = time.monotonic()
        self._pace = 0.0
        """Seconds on the clock for each second of a task."""

    def __call__(self, event: Event) -> None:
        match event:
            case Started(layers, first_layer):
                self._committed = range(first_layer, first_layer)
                self._began = time.monotonic()
                self._layer_weights = self._layer_weights or [1] * layers
            case TaskDone(stage, role) if stage.layer is not None and role != "storage":
                self._task_seconds[stage.layer] += event.seconds
                self._actors.add(event.actor)
            case LayerDone(layer):
                self._committed = range(self._committed.start, layer + 1)
                self._pace = self._measured_pace()

    def seconds_left(self) -> float:
        return self._seconds_for(self._layer_weights[self._committed.stop :])

    def total_seconds(self) -> float:
        """For all the layers, including those that are done."""
        return self._seconds_for(self._layer_weights)

    def _measured_pace(self) -> float:
        elapsed = time.monotonic() - self._began
        pace = elapsed / max(sum(self._task_seconds.values()), 1e-9)
        has_worked = any(self._task_seconds[layer] for layer in self._committed)
        if self._is_pipelined and has_worked:
            # A pipeline keeps all its actors busy only once it is full.
            return min(pace, 1 / len(self._actors))
        return pace

    def _seconds_for(self, layer_weights: Sequence[int]) -> float:
        """Each layer is judged by the committed ones that are nearest to it in size."""
        sizes = {layer: self._layer_weights[layer] for layer in self._committed}
        total = 0.0
        for size, count in Counter(layer_weights).items():
            nearest = min(sizes.values(), key=lambda other: abs(other - size))
            seconds = fmean(self._task_seconds[layer] for layer in sizes if sizes[layer] == nearest)
            total += count * seconds * (size / nearest if nearest else 1)
        return total * self._pace
