"""What all expert groups of a layer read, kept on the device from one group's task to the next."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from rayquant.actors.messages import Stored, Striped
from rayquant.methods.statistics import Statistics


class SharedInputs:
    """Only a cache of the object store. Nothing that it gives may be changed in place."""

    def __init__(self, room_bytes: int) -> None:
        self._room_bytes = room_bytes
        self._layer: int | None = None
        self._used_bytes = 0
        self._held: dict[Hashable, Any] = {}

    def use_for(self, layer: int | None) -> None:
        """Drops what was kept for another layer."""
        if layer != self._layer:
            self._layer = layer
            self._used_bytes = 0
            self._held.clear()

    def statistics(self, stored: Striped[Statistics]) -> Statistics:
        key = stored.stripes[0].key
        if key not in self._held:
            self._held[key] = stored.get()
        statistics: Statistics = self._held[key]
        return statistics

    def matrices(self, stored: Stored[Sequence[Tensor]]) -> Sequence[Tensor]:
        """On the device while there is room, and else where they lie in the store."""
        if stored.key not in self._held:
            mapped = stored.view()
            size = sum(matrix.nbytes for matrix in mapped)
            if self._used_bytes + size > self._room_bytes:
                return mapped
            self._used_bytes += size
            self._held[stored.key] = stored.get()
        matrices: Sequence[Tensor] = self._held[stored.key]
        return matrices
