"""Where a job's time went."""

import re
from collections import defaultdict

from rayquant.events import Event, TaskDone

# Some stages name their module or their experts' numbers, which would make hundreds of kinds.
_STAGE_KIND = re.compile(r"(?:observing|scaling|solving)(?: experts\b| the source)?|.*")


class StageClock:
    """Adds up the tasks' seconds by the kind of their stage."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def __call__(self, event: Event) -> None:
        if isinstance(event, TaskDone):
            self._seconds[_STAGE_KIND.findall(event.stage.name)[0]] += event.seconds

    def take(self) -> dict[str, float]:
        """The sums since the last call."""
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds
