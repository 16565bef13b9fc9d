"""Where a job's time went."""

from collections import defaultdict

from rayquant.events import Event, TaskDone


class StageClock:
    """Adds up the tasks' seconds by the kind of their stage."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def __call__(self, event: Event) -> None:
        if isinstance(event, TaskDone):
            self._seconds[event.stage.kind or event.stage.name] += event.seconds

    def take(self) -> dict[str, float]:
        """The sums since the last call."""
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds
