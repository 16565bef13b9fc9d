"""A group of experts' statistics in the modes that follow one model. `moe/refined.py` has the paired mode's.

A token counts by its routing weight, which is what its error is multiplied by.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from rayquant.methods.massive_activations import limited
from rayquant.methods.moe.rows import RoutedRows
from rayquant.methods.static_scales import channel_peaks, input_global_scale
from rayquant.methods.statistics import Statistics
from rayquant.methods.subsample import spread_rows
from rayquant.models.forward.experts import ExpertGroup

_UNROUTED_TOKENS = 256


@dataclass
class ExpertObserver(ABC):
    source: ExpertGroup
    routed: RoutedRows
    input_scales: Tensor | None
    """[H]: the channel scales that are folded into the norm ahead of all the experts."""

    @abstractmethod
    def gate_up(self) -> Statistics: ...

    @abstractmethod
    def down(self, solved: ExpertGroup, down_scales: Tensor) -> Statistics:
        """`solved` has gate and up as they are stored, with `down_scales` [E, I] folded into up."""

    def source_down(self) -> Statistics | None:
        """Of down's inputs in the source, to choose its channel scales by, if the mode has those."""
        return None

    def input_global_scales(self, solved: ExpertGroup) -> Tensor:
        """[2]: NVFP4's, for gate and up and for down, that hold the inputs of all these experts.

        Each is also tried on tokens that were not routed to it, which is all that an idle one has.
        """
        unrouted = self._any_inputs()
        solved = replace(solved, rounds_inputs=None)
        down_peaks = []
        for index, rows in self.routed.by_expert():
            inputs = self._as_folded(torch.cat([rows.inputs, unrouted]))
            down_peaks.append(channel_peaks(solved.activations(index, inputs)))
        gate_up_peaks = self._as_folded(torch.maximum(channel_peaks(self.routed.rows.inputs), channel_peaks(unrouted)))
        down = input_global_scale(torch.stack(down_peaks)).amin(0)
        return torch.cat([input_global_scale(gate_up_peaks), down])

    def _any_inputs(self) -> Tensor:
        return spread_rows(self.routed.rows.inputs, _UNROUTED_TOKENS)

    def _as_folded(self, inputs: Tensor) -> Tensor:
        """Rows as the quantized layer would give them."""
        return inputs


class SequentialObserver(ExpertObserver):
    """Its rows have come through the quantized layers."""

    def gate_up(self) -> Statistics:
        return self.routed.input_statistics()

    def down(self, solved: ExpertGroup, down_scales: Tensor) -> Statistics:
        return Statistics.stack(
            [
                Statistics.of(limited(solved.weighted_activations(index, rows.inputs, rows.gates)))
                for index, rows in self.routed.by_expert()
            ]
        )


class SourceObserver(ExpertObserver):
    """Its rows are the source's, which know nothing of any fold."""

    def gate_up(self) -> Statistics:
        statistics = self.routed.input_statistics()
        return statistics if self.input_scales is None else statistics.divided(self.input_scales)

    def down(self, solved: ExpertGroup, down_scales: Tensor) -> Statistics:
        return self._source_down.divided(down_scales)

    def source_down(self) -> Statistics:
        return self._source_down

    def _as_folded(self, inputs: Tensor) -> Tensor:
        return inputs if self.input_scales is None else inputs / self.input_scales.to(inputs.dtype)

    @cached_property
    def _source_down(self) -> Statistics:
        return Statistics.stack(
            [
                Statistics.with_magnitude(limited(self.source.weighted_activations(index, rows.inputs, rows.gates)))
                for index, rows in self.routed.by_expert()
            ]
        )
