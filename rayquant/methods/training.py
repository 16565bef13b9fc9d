"""Training rounded weights by gradient. What they are trained for is the caller's: any losses of their values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayquant.kernels.quantizers.base import Grid
from rayquant.kernels.quantizers.elements import ascending_levels
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.registry import quantizer_of
from rayquant.kernels.quantizers.scheme import Scheme

Loss = Callable[[list[Tensor]], Tensor]
"""From the weights' float32 values, for one batch."""


class Phase(NamedTuple):
    """The reaches say how far a code, and the logarithm of a scale, may move if every gradient agrees."""

    epochs: float
    least_steps: int
    code_reach: float
    scale_reach: float


# Scales alone first. Moving codes undoes the solver's cancellations before it finds its own, and may never catch up.
PHASES = (Phase(1.0, 16, code_reach=0.0, scale_reach=0.03), Phase(0.5, 12, code_reach=0.8, scale_reach=0.03))


class TrainableWeight:
    """Each code is a real place among the grid's levels, which the gradient reaches as if it were not rounded."""

    def __init__(self, start: Quantized, scheme: Scheme) -> None:
        self.start = start
        self.quantizer = quantizer_of(scheme)
        self.scale = start.steps[..., None]
        self.zero = start.zeros.float()[..., None]
        element = self.quantizer.element
        self.levels = ascending_levels(element, start.codes.device)
        self.gaps = torch.gradient(self.levels)[0]
        self.places = self.quantizer.grouped(torch.bucketize(element.decode(start.codes), self.levels).float())
        self.log_gain = torch.zeros_like(self.scale, requires_grad=self.quantizer.has_fine_scales)

    def value(self) -> Tensor:
        nearest = self._nearest_places()
        sliding = self.places * self.gaps[nearest]
        levels = sliding + (self.levels[nearest] - self.zero - sliding.detach())
        return self.start.completed((levels * (self.scale * self.log_gain.exp())).flatten(-2))

    def stored(self) -> Quantized:
        codes = self.quantizer.element.encode(self.levels[self._nearest_places()], 0).flatten(-2)
        if not self.quantizer.has_fine_scales:
            return replace(self.start, codes=codes)
        outer = self.quantizer.prepare(codes)
        scale = self.quantizer.storable(self.scale * self.log_gain.detach().exp(), outer)
        weight = self.quantizer.stored(codes, Grid(scale, self.zero), outer)
        return replace(weight, rotation=self.start.rotation, correction=self.start.correction)

    def _nearest_places(self) -> Tensor:
        return self.places.detach().round().nan_to_num_().clamp_(0, len(self.levels) - 1).int()


def train(
    start: Sequence[Quantized], schemes: Sequence[Scheme], batches: Sequence[Loss], held_out: Sequence[Loss], seed: int
) -> list[Quantized]:
    """The state that does best on `held_out` after any phase, or `start` if none beats it."""
    if not (start and batches and held_out):
        return list(start)
    random = torch.Generator().manual_seed(seed)
    best = list(start)
    least = _held_out_loss(start, held_out)
    for phase in PHASES:
        state = _trained(list(map(TrainableWeight, best, schemes)), phase, batches, random)
        if state and (loss := _held_out_loss(state, held_out)) < least:
            best = state
            least = loss
    return best


def _trained(
    weights: Sequence[TrainableWeight], phase: Phase, batches: Sequence[Loss], random: torch.Generator
) -> list[Quantized] | None:
    """Adam, with rates that fall in a straight line to zero. The state as it would be stored, if it is finite."""
    steps = max(phase.least_steps, round(phase.epochs * len(batches)))
    groups: list[dict[str, Any]] = []
    if gains := [weight.log_gain for weight in weights if weight.log_gain.requires_grad]:
        groups.append({"params": gains, "lr": 2 * phase.scale_reach / steps})
    if phase.code_reach:
        places = [weight.places.requires_grad_() for weight in weights]
        groups.append({"params": places, "lr": 2 * phase.code_reach / steps})
    if not groups:
        return None
    optimizer = torch.optim.Adam(groups, eps=1e-20, fused=True)
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    epochs = (torch.randperm(len(batches), generator=random).tolist() for _ in range(steps))
    for index in islice(chain.from_iterable(epochs), steps):
        with torch.enable_grad(), _deterministic():
            batches[index]([weight.value() for weight in weights]).backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
    is_finite = all(weight.log_gain.isfinite().all() and weight.places.isfinite().all() for weight in weights)
    return [weight.stored() for weight in weights] if is_finite else None


@contextmanager
def _deterministic() -> Iterator[None]:
    """By default, attention's backward pass on a GPU adds in whatever order its threads finish."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def relative_loss(found: Tensor, wanted: Tensor) -> Tensor:
    """Each token's squared error over its squared size, since the next norm divides by that size."""
    wanted = wanted.float()
    errors = (found.float() - wanted).square().sum(-1)
    return (errors / wanted.square().sum(-1).clamp(min=1e-20)).sum()


def _held_out_loss(state: Sequence[Quantized], losses: Sequence[Loss]) -> float:
    values = [weight.dequantize(torch.float32) for weight in state]
    return float(sum(loss(values) for loss in losses))
