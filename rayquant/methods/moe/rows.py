"""The activations of the tokens that a group of experts is calibrated on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rayquant.kernels.grouped_products import gathered_grams
from rayquant.kernels.transfer import copy_rows
from rayquant.methods.moe.tokens import TokensByExpert, importance_sample
from rayquant.methods.statistics import Statistics


class TokenRows(NamedTuple):
    """[tokens, H] each. Only the paired mode has more than the inputs."""

    inputs: Tensor
    source_inputs: Tensor | None = None
    residual_error: Tensor | None = None
    """See `moe.refined.residual_error`."""


@dataclass(frozen=True)
class ExpertRows:
    """One expert's rows, each kind gathered when it is first asked for."""

    gates: Tensor
    """[rows, 1]"""
    tokens: Tensor
    of_group: TokenRows

    @cached_property
    def inputs(self) -> Tensor:
        return self.of_group.inputs.index_select(0, self.tokens)

    @cached_property
    def source_inputs(self) -> Tensor:
        assert self.of_group.source_inputs is not None
        return self.of_group.source_inputs.index_select(0, self.tokens)

    @cached_property
    def residual_error(self) -> Tensor | None:
        error = self.of_group.residual_error
        return None if error is None else error.index_select(0, self.tokens)


@dataclass(frozen=True)
class RoutedRows:
    """A token is held once, however many of the experts it goes to."""

    rows: TokenRows
    sample: TokensByExpert

    @classmethod
    def gathered(cls, parts: Sequence["RoutedRows"], device: torch.device, by_importance: bool = False) -> "RoutedRows":
        """Only the rows that the parts' samples name. Samples are on the host, and rows there or on `device`.

        With `by_importance`, each expert keeps an `importance_sample` of its rows in all the parts.
        """
        used_tokens: list[Tensor] = []
        samples = []
        for part in parts:
            used, places = part.sample.tokens.unique(return_inverse=True)
            offset = sum(map(len, used_tokens))
            samples.append(TokensByExpert(places + offset, part.sample.gates, part.sample.counts))
            used_tokens.append(used)

        def gather(sources: Sequence[Tensor]) -> Tensor:
            counts = list(map(len, used_tokens))
            matrix = sources[0].new_empty(sum(counts), sources[0].shape[1], device=device)
            for source, tokens, out in zip(sources, used_tokens, matrix.split(counts), strict=True):
                copy_rows(source, tokens, out)
            return matrix

        kinds = zip(*(part.rows for part in parts), strict=True)
        inputs, *others = (None if sources[0] is None else gather(sources) for sources in kinds)
        assert inputs is not None
        return cls(TokenRows(inputs, *others), _merged(samples, device, by_importance))

    def by_expert(self) -> Iterator[tuple[int, ExpertRows]]:
        """Gathered anew each time, so that only one expert's rows exist at once."""
        return enumerate(map(self.of, range(len(self.sample.counts))))

    def of(self, index: int) -> ExpertRows:
        """Of the group's `index`-th expert, in the order of the tokens."""
        tokens, gates = self.sample.of(index)
        return ExpertRows(gates[:, None].to(self.rows.inputs.dtype), tokens, self.rows)

    def input_statistics(self) -> Statistics:
        """Of each expert's inputs times its routing weights."""
        inputs = self.rows.inputs
        bounds = torch.tensor(self.sample.bounds, dtype=torch.int32).to(inputs.device, non_blocking=True)
        hessians = gathered_grams(inputs, self.sample.tokens, self.sample.gates, bounds)
        return Statistics(hessians, None, bounds.diff().long())

    def tensors(self) -> list[Tensor]:
        return [self.sample.tokens, self.sample.gates, *(matrix for matrix in self.rows if matrix is not None)]


def _merged(samples: Sequence[TokensByExpert], device: torch.device, by_importance: bool) -> TokensByExpert:
    runs = []
    for index in range(len(samples[0].counts)):
        tokens, gates = zip(*(sample.of(index) for sample in samples), strict=True)
        run = torch.cat(tokens), torch.cat(gates)
        runs.append(importance_sample(*run) if by_importance else run)
    merged = TokensByExpert.joined(runs)
    return TokensByExpert(
        merged.tokens.to(device, non_blocking=True), merged.gates.to(device, non_blocking=True), merged.counts
    )
