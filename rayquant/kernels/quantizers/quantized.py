from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayquant.kernels import int8
from rayquant.kernels.permute import row_chunks
from rayquant.kernels.quantizers.elements import Element, Integers
from rayquant.kernels.rotation import Rotation

_BY_ROW = ("codes", "scales", "zeros", "row_scales")
_ANY_INTEGERS = Integers(8)


class LowRank(NamedTuple):
    """A correction `up @ down` of a weight."""

    down: Tensor
    """[rank, K]: LoRA's A."""
    up: Tensor
    """[N, rank]: LoRA's B, with its scaling applied."""


@dataclass(frozen=True)
class Quantized:
    """Rounded weights with N rows, K columns and G groups a row, under any leading batch axes."""

    codes: Tensor
    """uint8 [..., N, K]"""
    scales: Tensor
    """[..., N, G]: each group's scale times its outer scale."""
    zeros: Tensor
    """uint8 [..., N, G]"""
    column_groups: Tensor | None = None
    """[K]: each column's group, in checkpoints whose groups are not runs of columns."""
    row_scales: Tensor | None = None
    """[..., N, 1]: QQQ's. With these, `scales` only lead to int8 values, which these then multiply."""
    rotation: Rotation | None = None
    """What the inputs of all these rows pass through first."""
    correction: LowRank | None = None
    """Only a whole linear has one."""
    element: Element = _ANY_INTEGERS
    """What the codes stand for."""

    @classmethod
    def joined(cls, parts: Sequence["Quantized"]) -> "Quantized":
        """The rows of `parts`, one below the other."""
        if len(parts) == 1:
            return parts[0]
        rows: dict[str, Any] = {name: torch.cat([vars(part)[name] for part in parts]) for name in parts[0]._by_row}
        return replace(parts[0], **rows)

    def __getitem__(self, index: int | slice | Tensor | tuple[int | slice, ...]) -> "Quantized":
        """Select along the batch and row axes."""
        correction = self.correction and self.correction._replace(up=self.correction.up[index])
        return replace(self, correction=correction, **{name: vars(self)[name][index] for name in self._by_row})

    def put(self, index: int, matrix: "Quantized") -> None:
        """Overwrite one matrix of the batch."""
        for name in self._by_row:
            vars(self)[name][index] = vars(matrix)[name]

    @property
    def steps(self) -> Tensor:
        """float32 [..., N, G]: all that a level is multiplied by."""
        return self.scales.float() if self.row_scales is None else self.scales * self.row_scales

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The float weights that give the same outputs."""
        needs_float32 = self.rotation or self.correction
        values = torch.empty_like(
            self.codes, dtype=torch.float32 if needs_float32 else dtype, memory_format=torch.contiguous_format
        )
        uncorrected = replace(self, correction=None)
        for rows in row_chunks(self.codes):
            values[rows] = uncorrected[rows]._values()
        return self.completed(values).to(dtype)

    def completed(self, values: Tensor) -> Tensor:
        """The float weights, if the codes stood for `values`."""
        if self.rotation:
            values = self.rotation.undone(values)
        if self.correction:
            values = values.addmm(self.correction.up.float(), self.correction.down.float())
        return values

    def _values(self) -> Tensor:
        values = self.element.decode(self.codes)
        scales = self.scales.float()
        zeros = self.zeros.float()
        if self.column_groups is None:
            groups = values.unflatten(-1, (scales.shape[-1], -1))
            values = groups.sub_(zeros[..., None]).mul_(scales[..., None]).flatten(-2)
        else:
            values.sub_(zeros[..., self.column_groups]).mul_(scales[..., self.column_groups])
        if self.row_scales is not None:
            values.round_().clamp_(-int8.LARGEST - 1, int8.LARGEST).mul_(self.row_scales)
        return values

    @property
    def _by_row(self) -> list[str]:
        return [name for name in _BY_ROW if vars(self)[name] is not None]
