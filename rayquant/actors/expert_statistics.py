"""A group of experts' statistics, from whichever streams the method calibrates on.

A token counts by its routing weight, which is what its error is multiplied by.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property

from torch import Tensor

from rayquant.actors.routed_rows import ANY_EXPERT, ExpertRows, RoutedRows
from rayquant.methods.statistics import Statistics
from rayquant.models.forward.experts import ExpertGroup


class OurStream:
    """Rows that have come through the quantized layers, and through norms that `input_scales` are folded into."""

    def __init__(self, source: ExpertGroup, routed: RoutedRows, input_scales: Tensor | None) -> None:
        self.source, self.routed, self.input_scales = source, routed, input_scales

    def each(self) -> Iterable[tuple[int, ExpertRows]]:
        """Gathered anew each time, so that only one expert's rows exist at once."""
        return enumerate(map(self.routed.of, self.source.ids))

    def first(self) -> Statistics:
        return self.routed.input_statistics(self.source.ids[0], len(self.source.ids))

    def down(self, rounded: ExpertGroup, down_scales: Tensor) -> Statistics:
        """`rounded` has its first projections as they are stored."""
        return Statistics.stack([Statistics.of(hidden) for hidden in self._behind_first(rounded)])

    def _behind_first(self, group: ExpertGroup) -> Iterator[Tensor]:
        return (group.weighted_activations(index, rows.inputs, rows.gates) for index, rows in self.each())


class SourceStream(OurStream):
    """The source's rows, which know nothing of any fold."""

    @cached_property
    def unscaled_down(self) -> Statistics:
        """Of down's inputs in the source, to choose its channel scales by."""
        return Statistics.stack([Statistics.with_magnitude(hidden) for hidden in self._behind_first(self.source)])

    def first(self) -> Statistics:
        return super().first() if self.input_scales is None else super().first().divided(self.input_scales)

    def down(self, rounded: ExpertGroup, down_scales: Tensor) -> Statistics:
        return self.unscaled_down.divided(down_scales)


class BothStreams(OurStream):
    """Our rows beside the source's. Each expert also gets a share of `pooled`, the statistics of all tokens."""

    def __init__(
        self,
        source: ExpertGroup,
        routed: RoutedRows,
        input_scales: Tensor | None,
        pooled: Statistics,
        unrouted: RoutedRows,
    ) -> None:
        super().__init__(source, routed, input_scales)
        self.pooled, self.unrouted = pooled, unrouted.of(ANY_EXPERT)
        self._wanted = [self._source_hidden(index, rows) for index, rows in self.each()]
        indices = range(len(source.ids))
        priors = [Statistics.with_magnitude(self._source_hidden(index, self.unrouted)) for index in indices]
        self._down_prior = Statistics.stack(priors)

    @property
    def unscaled_down(self) -> Statistics:
        return Statistics.stack([Statistics.with_magnitude(hidden) for hidden in self._wanted]) + self._down_prior

    def first(self) -> Statistics:
        scales = 1 if self.input_scales is None else self.input_scales.to(self.unrouted.gates.dtype)
        own = Statistics.stack(
            [Statistics.of(r.inputs.mul_(r.gates), (r.source_inputs / scales).mul_(r.gates)) for _, r in self.each()]
        )
        share = self.unrouted.gates.float().square().sum() / self.pooled.tokens
        own.gram.addcmul_(self.pooled.gram, share)
        assert own.input_drift is not None and self.pooled.input_drift is not None
        own.input_drift.addcmul_(self.pooled.input_drift, share)
        return own

    def down(self, rounded: ExpertGroup, down_scales: Tensor) -> Statistics:
        own = Statistics.stack(
            [
                Statistics.of(
                    rounded.weighted_activations(i, rows.inputs, rows.gates),
                    self._wanted[i] / down_scales[i].to(rows.gates.dtype),
                    _owed(rows),
                )
                for i, rows in self.each()
            ]
        )
        own.gram.add_(self._down_prior.divided(down_scales).gram)
        return own

    def wanted_outputs(self, index: int, rows: ExpertRows) -> Tensor:
        """What the expert should add to the layer's sum."""
        wanted, owed = self.source.weighted_outputs(index, rows.source_inputs, rows.gates), _owed(rows)
        return wanted if owed is None else wanted.add_(owed)

    def _source_hidden(self, index: int, rows: ExpertRows) -> Tensor:
        return self.source.weighted_activations(index, rows.source_inputs, rows.gates)


def _owed(rows: ExpertRows) -> Tensor | None:
    """A token's experts share what the stream has lost by their squared routing weights, which moves them least."""
    return None if rows.lost is None else rows.lost * rows.gates.square()
