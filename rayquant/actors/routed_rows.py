"""The calibration rows of one group of experts, as they travel from the lanes to the group's task."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rayquant.actors.calibration_routing import Routing
from rayquant.kernels.slots import SortedSlots
from rayquant.methods.sampling import spread_indices
from rayquant.methods.statistics import Statistics
from rayquant.models.layer_run import joined

ANY_EXPERT = -1
"""Marks slots of tokens taken whatever their routing, which stand in for those that calibration did not show."""


class ExpertRows(NamedTuple):
    """One expert's rows. With a single stream, `source_inputs` are the `inputs` and nothing is `lost`."""

    gates: Tensor
    """[rows, 1]"""
    inputs: Tensor
    source_inputs: Tensor
    lost: Tensor | None = None
    """What the layer's output lacks, over the sum of the token's squared routing weights."""


@dataclass(frozen=True)
class RoutedRows:
    """A token is held once, however many of the group's experts it goes to. A slot is one token for one expert."""

    matrices: tuple[Tensor, ...]
    """[tokens, H] each, in the order of `ExpertRows`."""
    slot_tokens: Tensor
    slot_experts: Tensor
    slot_gates: Tensor

    @classmethod
    def routed(cls, routing: Routing, extras: Sequence[Tensor], group: range, cap: int) -> "RoutedRows":
        """At most `cap` tokens for each expert."""
        tokens, experts, gates = [], [], []
        for expert in group:
            kept, weights = routing.sample(expert, cap)
            tokens.append(kept)
            experts.append(torch.full_like(kept, expert))
            gates.append(weights)
        distinct, slot_tokens = torch.cat(tokens).unique(return_inverse=True)
        matrices = tuple(matrix.index_select(0, distinct) for matrix in (routing.own.hidden, *extras))
        return cls(matrices, slot_tokens, torch.cat(experts), torch.cat(gates))

    @classmethod
    def unrouted(cls, routing: Routing, extras: Sequence[Tensor], count: int) -> "RoutedRows":
        """Tokens for `ANY_EXPERT`, each with a typical routing weight."""
        call = routing.own
        tokens = spread_indices(len(call.hidden), count, call.hidden.device)
        matrices = tuple(matrix.index_select(0, tokens) for matrix in (call.hidden, *extras[:1]))
        slots, gate = torch.arange(len(tokens), device=tokens.device), call.gates.float().square().mean().sqrt()
        return cls(matrices, slots, torch.full_like(slots, ANY_EXPERT), gate.expand(len(tokens)))

    @classmethod
    def join(cls, parts: Sequence["RoutedRows"]) -> "RoutedRows":
        offsets = accumulate((len(part.matrices[0]) for part in parts), initial=0)
        return cls(
            tuple(map(joined, zip(*(part.matrices for part in parts), strict=True))),
            joined([part.slot_tokens + offset for part, offset in zip(parts, offsets, strict=False)]),
            joined([part.slot_experts for part in parts]),
            joined([part.slot_gates for part in parts]),
        )

    def of(self, expert: int) -> ExpertRows:
        """In the order of the shards."""
        slots = self._sorted.order[self._sorted.span(expert)]
        tokens, gates = self.slot_tokens[slots], self.slot_gates[slots, None].to(self.matrices[0].dtype)
        inputs, *extras = (matrix.index_select(0, tokens) for matrix in self.matrices)
        return ExpertRows(gates, inputs, *(extras or [inputs]))

    def input_statistics(self, first: int, count: int) -> Statistics:
        """Of the `inputs` times the `gates` of `count` experts from the `first`."""
        slots, bounds = self._sorted.order[self._sorted.span(first, count)], self._sorted.bounds(first, count)
        return Statistics.of_gathered(self.matrices[0], self.slot_tokens[slots], self.slot_gates[slots], bounds)

    @cached_property
    def _sorted(self) -> SortedSlots:
        return SortedSlots(self.slot_experts)
