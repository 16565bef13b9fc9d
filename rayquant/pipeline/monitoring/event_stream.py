"""The one stream that a run's events go through."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rayquant.events import Event, LayerDone, Listener
from rayquant.pipeline.monitoring.eta import Eta


class EventStream:
    """A listener that passes each event to all its subscribers."""

    def __init__(self, *subscribers: Listener) -> None:
        self._subscribers = subscribers
        self.eta = Eta(is_pipelined=True)
        """Hears each event first, since every `LayerDone` carries its estimate."""

    def __call__(self, event: Event) -> None:
        self.eta(event)
        if isinstance(event, LayerDone):
            event = replace(event, seconds_left=self.eta.seconds_left())
        for subscriber in self._subscribers:
            subscriber(event)

    @contextmanager
    def subscribed(self, *subscribers: Listener) -> Iterator[None]:
        """These hear an event before the earlier ones, so a caller's own listener finds it recorded already."""
        earlier = self._subscribers
        self._subscribers = (*subscribers, *earlier)
        try:
            yield
        finally:
            self._subscribers = earlier
