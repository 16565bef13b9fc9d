"""The calibration rows of one group of experts, as they travel from the lanes to the group's task."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from rayquant.actors.calibration_routing import Routing
from rayquant.actors.messages import Selection
from rayquant.kernels.slots import SortedSlots
from rayquant.kernels.transfer import copy_rows
from rayquant.methods.sampling import spread_indices
from rayquant.methods.statistics import Statistics
from rayquant.models.forward.partial import joined

ANY_EXPERT = -1
"""Marks slots of tokens taken whatever their routing, which stand in for those that calibration did not show."""


@dataclass(frozen=True)
class ExpertRows:
    """One expert's rows, each kind gathered when it is first asked for."""

    gates: Tensor
    """[rows, 1]"""
    tokens: Tensor
    matrices: tuple[Tensor, ...]

    @cached_property
    def inputs(self) -> Tensor:
        return self.matrices[0].index_select(0, self.tokens)

    @cached_property
    def source_inputs(self) -> Tensor:
        return self.matrices[1].index_select(0, self.tokens)

    @cached_property
    def lost(self) -> Tensor | None:
        """What the layer's output lacks, over the sum of the token's squared routing weights."""
        return self.matrices[2].index_select(0, self.tokens) if self.matrices[2:] else None


@dataclass(frozen=True)
class RoutedRows:
    """A token is held once, however many of the group's experts it goes to. A slot is one token for one expert."""

    matrices: tuple[Tensor, ...]
    """[tokens, H] each: the inputs, and with two streams the source's, and perhaps what is lost."""
    slot_tokens: Tensor
    slot_experts: Tensor
    slot_gates: Tensor

    @classmethod
    def gathered(
        cls, lanes: Sequence[tuple[Routing, Sequence[Tensor], Selection]], device: torch.device
    ) -> "RoutedRows":
        """From each lane's routing and matrices. Those may be on the host or on `device`."""
        slots = []
        distinct_tokens: list[Tensor] = []
        for routing, _, selection in lanes:
            tokens, gates = zip(*map(routing.sample, *selection), strict=True)
            experts = [torch.full_like(own, expert) for own, expert in zip(tokens, selection.experts, strict=True)]
            distinct, places = torch.cat(tokens).unique(return_inverse=True)
            slots.append((places + sum(map(len, distinct_tokens)), torch.cat(experts), torch.cat(gates)))
            distinct_tokens.append(distinct)
        counts = list(map(len, distinct_tokens))
        matrices = []
        for sources in zip(*(lane_matrices for _, lane_matrices, _ in lanes), strict=True):
            matrices.append(sources[0].new_empty(sum(counts), sources[0].shape[1], device=device))
            for source, rows, out in zip(sources, distinct_tokens, matrices[-1].split(counts), strict=True):
                copy_rows(source, rows, out)
        columns = (joined(column).to(device, non_blocking=True) for column in zip(*slots, strict=True))
        return cls(tuple(matrices), *columns)

    @classmethod
    def unrouted(cls, matrices: Sequence[Tensor], gates: Tensor, count: int) -> "RoutedRows":
        """`count` of a shard's tokens for `ANY_EXPERT`, each with a typical routing weight."""
        tokens = spread_indices(len(gates), count, gates.device)
        slots = torch.arange(len(tokens), device=tokens.device)
        gate = gates.square().mean().sqrt()
        rows = tuple(matrix.index_select(0, tokens) for matrix in matrices)
        return cls(rows, slots, torch.full_like(slots, ANY_EXPERT), gate.expand(len(tokens)))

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
        """In the order of the tokens."""
        slots = self._sorted.order[self._sorted.span(expert)]
        gates = self.slot_gates[slots, None].to(self.matrices[0].dtype)
        return ExpertRows(gates, self.slot_tokens[slots], self.matrices)

    def input_statistics(self, first: int, count: int) -> Statistics:
        """Of the `inputs` times the `gates` of `count` experts from the `first`."""
        slots, bounds = self._sorted.order[self._sorted.span(first, count)], self._sorted.bounds(first, count)
        return Statistics.of_gathered(self.matrices[0], self.slot_tokens[slots], self.slot_gates[slots], bounds)

    @cached_property
    def _sorted(self) -> SortedSlots:
        return SortedSlots(self.slot_experts)
