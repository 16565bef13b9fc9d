"""Listeners that keep a job's time: where it went, and how much is left."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from rayquant.events import Event, LayerDone, Listener, Started, TaskDone

# Some stages name their module or their experts' numbers, which would make hundreds of kinds.
_STAGE_KIND = re.compile(r"(?:observing|scaling|solving)(?: experts\b| the source)?|.*")


class StageClock:
    """Adds up the tasks' seconds by the kind of their stage."""

    def __init__(self) -> None:
        self._tasks: list[dict[str, float]] = []

    def __call__(self, event: Event) -> None:
        if isinstance(event, TaskDone):
            self._tasks.append({_STAGE_KIND.findall(event.stage.name)[0]: event.seconds})

    def take(self) -> dict[str, float]:
        """The sums since the last call."""
        tasks, self._tasks = self._tasks, []
        return added_up(tasks)


def added_up(timings: Iterable[Mapping[str, float]]) -> dict[str, float]:
    sums: defaultdict[str, float] = defaultdict(float)
    for timing in timings:
        for stage, seconds in timing.items():
            sums[stage] += seconds
    return dict(sums)


class TimeLeft:
    """Passes events on, with an estimate in each `LayerDone`. Without `layer_weights`, all layers count the same."""

    def __init__(self, listener: Listener, is_pipelined: bool, layer_weights: Sequence[int] = ()) -> None:
        self.listener, self.is_pipelined, self.layer_weights = listener, is_pipelined, layer_weights
        self._busy: defaultdict[int, float] = defaultdict(float)
        self._actors: set[int] = set()
        self._first, self._began, self._pace = 0, time.monotonic(), 0.0

    def __call__(self, event: Event) -> None:
        match event:
            case Started(layers, first_layer):
                self._first, self._began = first_layer, time.monotonic()
                self.layer_weights = self.layer_weights or [1] * layers
            case TaskDone(stage, role) if stage.layer is not None and role != "storage":
                self._busy[stage.layer] += event.seconds
                self._actors.add(event.actor)
            case LayerDone(layer):
                # Seconds on the clock for each second of an actor's. A pipeline is at its best only once it is full.
                busy = sum(self._busy[index] for index in range(self._first, layer + 1))
                elapsed = (time.monotonic() - self._began) / max(sum(self._busy.values()), 1e-9)
                self._pace = min(elapsed, 1 / max(1, len(self._actors))) if self.is_pipelined and busy else elapsed
                event = replace(event, seconds_left=self.seconds_for(layer + 1, layer + 1))
        self.listener(event)

    def seconds_for(self, first: int, committed: int) -> float:
        """An estimate for the layers from `first` on, each from those of this run that are nearest to it in size."""
        sizes, seen = self.layer_weights, range(self._first, committed)
        total = 0.0
        for size, count in Counter(sizes[first:]).items():
            nearest = min((sizes[layer] for layer in seen), key=lambda other: abs(other - size))
            alike = fmean(self._busy[layer] for layer in seen if sizes[layer] == nearest)
            total += count * alike * (size / nearest if nearest else 1)
        return total * self._pace
