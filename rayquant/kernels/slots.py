"""A slot is one token for one expert."""

from bisect import bisect_left
from itertools import accumulate

import torch
from torch import Tensor


class SortedSlots:
    """Slots in the order of their experts. Only making this waits for the device; no question to it does."""

    def __init__(self, experts: Tensor) -> None:
        self._experts, self.order = experts.sort(stable=True)
        present, counts = self._experts.unique_consecutive(return_counts=True)
        self._present = present.tolist()
        self._starts = [0, *accumulate(counts.tolist())]

    def span(self, first: int, count: int = 1) -> slice:
        """The part of `order` that belongs to `count` experts from the `first`."""
        start = bisect_left(self._present, first)
        stop = bisect_left(self._present, first + count)
        return slice(self._starts[start], self._starts[stop])

    def bounds(self, first: int, count: int) -> Tensor:
        """int32 [count + 1]: where within their `span` each of these experts begins, and where the last one ends."""
        experts = torch.arange(first, first + count + 1, dtype=self._experts.dtype, device=self._experts.device)
        return torch.searchsorted(self._experts[self.span(first, count)], experts, out_int32=True)
