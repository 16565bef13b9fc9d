from dataclasses import dataclass

import torch
from torch import Tensor

from rayquant.kernels import products


@dataclass(frozen=True)
class Statistics:
    """Sums over the tokens that reached each of a batch of B matrices with K columns."""

    gram: Tensor
    """[B, K, K]: H = XᵀX, so that a change ΔW of the weights costs tr(ΔW H ΔWᵀ) in the output."""
    magnitude: Tensor
    """[B, K]: Σ|x|."""
    tokens: Tensor
    """[B]"""

    @classmethod
    def of(cls, inputs: Tensor) -> "Statistics":
        """For one matrix, from its inputs [tokens, K]."""
        magnitude = inputs.abs().sum(0, dtype=torch.float32)
        return cls(products.gram(inputs)[None], magnitude[None], torch.tensor([len(inputs)]))

    @classmethod
    def stack(cls, parts: list["Statistics"]) -> "Statistics":
        return cls(*(torch.cat(tensors) for tensors in zip(*(vars(part).values() for part in parts), strict=True)))

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(self.gram + other.gram, self.magnitude + other.magnitude, self.tokens + other.tokens)

    def __getitem__(self, batch: slice | list[int]) -> "Statistics":
        return Statistics(self.gram[batch], self.magnitude[batch], self.tokens[batch])

    @property
    def energy(self) -> Tensor:
        """[B, K]: Σx²."""
        return self.gram.diagonal(dim1=1, dim2=2)

    def divided(self, scales: Tensor) -> "Statistics":
        """The statistics of `x / scales`, for scales [K] or [B, K]."""
        gram = (self.gram / scales[..., None]).div_(scales[..., None, :])
        return Statistics(gram, self.magnitude / scales, self.tokens)
