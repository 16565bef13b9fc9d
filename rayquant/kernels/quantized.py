from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quantized:
    """Rounded weights with N rows, K columns and G groups a row, under any leading batch axes."""

    codes: Tensor
    """uint8 or FP8 [..., N, K]"""
    scales: Tensor
    """[..., N, G]"""
    zeros: Tensor
    """uint8 [..., N, G]"""
    column_groups: Tensor | None = None
    """[K]: each column's group, in checkpoints whose groups are not runs of columns."""

    @classmethod
    def joined(cls, parts: Sequence["Quantized"]) -> "Quantized":
        """The rows of `parts`, one below the other."""
        return cls(*(torch.cat(field) for field in zip(*((p.codes, p.scales, p.zeros) for p in parts), strict=True)))

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "Quantized":
        """Select along the batch and row axes."""
        return Quantized(self.codes[index], self.scales[index], self.zeros[index], self.column_groups)

    def put(self, index: int, matrix: "Quantized") -> None:
        """Overwrite one matrix of the batch."""
        self.codes[index], self.scales[index], self.zeros[index] = matrix.codes, matrix.scales, matrix.zeros

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        # Differences of codes are exact in 16 bits, so with scales in `dtype` the product is rounded only once.
        exact = dtype if self.scales.dtype == dtype else torch.float32
        levels, scales, zeros = self.codes.to(exact), self.scales.to(exact), self.zeros.to(exact)
        if self.column_groups is not None:
            return levels.sub_(zeros[..., self.column_groups]).mul_(scales[..., self.column_groups]).to(dtype)
        groups = levels.unflatten(-1, (scales.shape[-1], -1))
        return groups.sub_(zeros[..., None]).mul_(scales[..., None]).flatten(-2).to(dtype)
