from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rayquant.kernels import products
from rayquant.kernels.grouped_products import gathered_grams


@dataclass(frozen=True)
class Statistics:
    """Sums over the tokens that reached each of a batch of B matrices with N rows and K columns."""

    gram: Tensor
    """[B, K, K]: H = XᵀX, so that a change ΔW of the weights costs tr(ΔW H ΔWᵀ) in the output."""
    magnitude: Tensor | None
    """[B, K]: Σ|x|, which only a search for channel scales may need."""
    tokens: Tensor
    """[B]"""
    input_drift: Tensor | None = None
    """[B, K, K]: (Xs - X)ᵀX, where the source model has the inputs Xs."""
    output_drift: Tensor | None = None
    """[B, N, K]: RᵀX, where the outputs should also make up for R, such as what the residual stream has lost."""

    @classmethod
    def of(cls, inputs: Tensor, source_inputs: Tensor | None = None, lost: Tensor | None = None) -> "Statistics":
        """For one matrix, from a row for each token."""
        difference = None if source_inputs is None else (source_inputs - inputs).to(inputs.dtype)
        drifts = (None if left is None else products.cross(left, inputs)[None] for left in (difference, lost))
        tokens = torch.full([1], len(inputs), device=inputs.device)
        return cls(products.gram(inputs)[None], None, tokens, *drifts)

    @classmethod
    def with_magnitude(cls, inputs: Tensor) -> "Statistics":
        return replace(cls.of(inputs), magnitude=inputs.abs().sum(0, dtype=torch.float32)[None])

    @classmethod
    def of_gathered(cls, inputs: Tensor, tokens: Tensor, gates: Tensor, bounds: Tensor) -> "Statistics":
        """For each run of the rows `inputs[tokens] * gates[:, None]` between two neighbouring `bounds`."""
        return cls(gathered_grams(inputs, tokens, gates, bounds), None, bounds.diff().long())

    @classmethod
    def stack(cls, parts: Sequence["Statistics"]) -> "Statistics":
        return parts[0] if len(parts) == 1 else cls._combined(parts, torch.cat)

    @classmethod
    def of_stripes(cls, stripes: Sequence["Statistics"]) -> "Statistics":
        if len(stripes) == 1:
            return stripes[0]
        return cls._combined(stripes, lambda parts: parts[0] if parts[0].ndim == 1 else torch.cat(parts, 1))

    def stripes(self, count: int) -> list["Statistics"]:
        """Runs of rows, which add up as the whole does. Each has the count of tokens."""

        def stripe(index: int) -> "Statistics":
            return self._combined(
                [self], lambda one: one[0] if one[0].ndim == 1 else one[0].tensor_split(count, 1)[index]
            )

        return list(map(stripe, range(count)))

    def __add__(self, other: "Statistics") -> "Statistics":
        return self._combined((self, other), lambda pair: pair[0] + pair[1])

    def __iadd__(self, other: "Statistics") -> "Statistics":
        return self._combined((self, other), lambda pair: pair[0].add_(pair[1]))

    def for_rows(self, rows: range) -> "Statistics":
        """For some rows of the matrices."""
        drift = self.output_drift
        return self if drift is None else replace(self, output_drift=drift[:, rows.start : rows.stop].contiguous())

    @property
    def energy(self) -> Tensor:
        """[B, K]: Σx²."""
        return self.gram.diagonal(dim1=1, dim2=2)

    def pull(self, weight: Tensor) -> Tensor:
        """[B, N, K]: what `weight` leaves missing from the source's outputs, times the inputs."""
        if self.input_drift is None:
            assert self.output_drift is not None
            return self.output_drift
        dtype = products.loose_dtype(weight.device)
        pull = (weight.to(dtype) @ self.input_drift.to(dtype)).float()
        return pull if self.output_drift is None else pull.add_(self.output_drift)

    def divided(self, scales: Tensor) -> "Statistics":
        """The statistics of `x / scales`, for scales [K] or [B, K]."""
        rows, columns = scales[..., None], scales[..., None, :]
        return Statistics(
            (self.gram / rows).div_(columns),
            None if self.magnitude is None else self.magnitude / scales,
            self.tokens,
            None if self.input_drift is None else (self.input_drift / rows).div_(columns),
            None if self.output_drift is None else self.output_drift / columns,
        )

    @classmethod
    def _combined(cls, parts: Sequence["Statistics"], combine: Callable[[Any], Tensor]) -> "Statistics":
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        values: list[Any] = [None if tensors[0] is None else combine(tensors) for tensors in fields]
        return cls(*values)
