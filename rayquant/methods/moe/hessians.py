"""A group of experts' statistics in the modes that follow one model. `moe/refined.py` has the paired mode's.

A token counts by its routing weight, which is what its error is multiplied by.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from rayquant.methods.moe.rows import RoutedRows
from rayquant.methods.statistics import Statistics
from rayquant.models.forward.experts import ExpertGroup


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


class SequentialObserver(ExpertObserver):
    """Its rows have come through the quantized layers."""

    def gate_up(self) -> Statistics:
        return self.routed.input_statistics()

    def down(self, solved: ExpertGroup, down_scales: Tensor) -> Statistics:
        return Statistics.stack(
            [
                Statistics.of(solved.weighted_activations(index, rows.inputs, rows.gates))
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

    @cached_property
    def _source_down(self) -> Statistics:
        return Statistics.stack(
            [
                Statistics.with_magnitude(self.source.weighted_activations(index, rows.inputs, rows.gates))
                for index, rows in self.routed.by_expert()
            ]
        )
