"""What a method is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from rayquant.kernels.quantizers.base import Quantizer
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.registry import quantizer_of
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.recipe import CalibrationMode
from rayquant.methods.statistics import Statistics


@dataclass(frozen=True)
class Problem:
    """A batch of matrices to round: a group of experts, or the linears that share an input as one matrix."""

    weight: Tensor
    """float32 [B, N, K]"""
    statistics: Statistics
    scheme: Scheme
    damping: float
    feeds_softmax: Tensor | None = None
    """bool [N]: the rows that make queries or keys."""
    clip: bool = True
    weight_term: bool = True
    """These two switch off parts of AWQ."""
    shared_scales: Tensor | None = None
    """These rows' outer scales, if they depend on rows that are solved elsewhere."""

    @property
    def quantizer(self) -> Quantizer:
        return quantizer_of(self.scheme)

    def outer_scales(self) -> Tensor:
        return self.quantizer.prepare(self.weight) if self.shared_scales is None else self.shared_scales


@dataclass(frozen=True)
class Solution:
    weight: Quantized
    fallbacks: list[str]
    """For each matrix, how it was treated differently than asked, or ''."""


Tie = Callable[[Tensor], Tensor]
"""Averages per-channel values [..., K] over the channels that must share a scale."""


@dataclass(frozen=True)
class Method:
    mode: CalibrationMode
    solve: Callable[[Problem], Solution] | None = None
    """None for RTN."""
    channel_scales: Callable[[Problem, Tie], Tensor] | None = None
    """Chooses scales [B, K] for the columns, which are folded into the layer before anything is quantized."""
    refit: Callable[[Tensor, Statistics, Scheme | None], Tensor] | None = None
    """Moves float weights [B, N, K] toward the source's outputs: routers for good, others before their solve."""
    hessian_copies: int = 3
    weight_copies: int = 7
    """Float32 copies of each that a solve holds at once, for the memory forecast."""

    def __post_init__(self) -> None:
        if self.channel_scales and not self.mode.uses_source:
            raise ValueError("Channel scales are chosen from the source's statistics, which this mode does not take.")
        if self.refit and self.mode is not CalibrationMode.PAIRED:
            raise ValueError("A refit needs the paired mode.")
