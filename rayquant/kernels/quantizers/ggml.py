"""GGUF's scalar types. A group's scale is a float16, or a small integer times that of its block of 256 weights."""

from collections.abc import Iterable

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.kernels.quantizers.base import Grid, Quantizer
from rayquant.kernels.quantizers.elements import (
    HALF,
    SMALLEST_HALF,
    Element,
    Integers,
    OffsetIntegers,
    SymmetricBytes,
    Table,
    constants,
    round_within_,
)
from rayquant.kernels.quantizers.ggml_types import GGML_TYPES
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme

IQ4_LEVELS = Table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
# Of the types with blocks of 256 weights: the largest multiple of the block's scale that a group can have.
_LARGEST_MULTIPLES = {"Q2_K": 15, "Q3_K": 31, "Q4_K": 63, "Q5_K": 63, "Q6_K": 127, "IQ4_XS": 31}
# By bits. The coarser the grid, the more it pays to clip.
_SIGNED_RANGES = {3: (0.74, 1.16), 4: (0.88, 1.12), 5: (0.95, 1.12), 6: (0.98, 1.12), 8: (1.0, 1.06)}
_OFFSET_RANGES = {2: (0.68, 1.0), 4: (0.91, 1.02), 5: (0.96, 1.04)}
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_LARGEST_SHIFT = 0.4
# These groups are narrow, so more candidates gain more than they do elsewhere.
_CANDIDATES_MULTIPLE = 2


class GgmlQuantizer(Quantizer):
    has_fine_scales = False
    always_searches = True
    scale_dtype = torch.float32
    factor_range: tuple[float, float]
    largest_multiple = 0
    """Of a block's scale, in a type that has those."""
    block_unit = 1.0
    """A group's scale is its multiple, times this, times the block's float16."""

    def __init__(self, scheme: Scheme) -> None:
        super().__init__(scheme)
        self.type = GGML_TYPES[scheme.name or ""]
        self.largest_multiple = _LARGEST_MULTIPLES.get(self.type.name, self.largest_multiple)

    @property
    def scale_type(self) -> Element:
        return Integers(8) if self.largest_multiple else HALF

    @property
    def scale_range(self) -> tuple[float, float]:
        return (1.0, float(self.largest_multiple)) if self.largest_multiple else super().scale_range

    def solver_factors(self, count: int) -> tuple[float, ...]:
        return tuple(torch.linspace(*self.factor_range, _CANDIDATES_MULTIPLE * count).tolist())

    def block_weights(self, columns: int) -> int:
        return self.type.block_weights

    def needed_scales(self, groups: Tensor) -> Tensor:
        """[..., G]: the size of scale that each group's block must have room for."""
        raise NotImplementedError

    def outer_scales(self, linears: Iterable[Tensor]) -> list[Tensor]:
        return list(map(self._block_scales, linears)) if self.largest_multiple else super().outer_scales(linears)

    def stored(self, codes: Tensor, grid: Grid, outer: Tensor) -> Quantized:
        scales = grid.scale[..., 0]
        blocks = outer[..., :: self._groups_per_block] / self.block_unit if self.largest_multiple else None
        widest = (scales if blocks is None else blocks) * (1 if self.scheme.symmetric else self.element.highest)
        if not codes.is_meta and not widest.half().isfinite().all():
            raise RayquantError("the weights are too large for float16 scales.")
        return Quantized(codes, scales, grid.zero[..., 0], element=self.element, block_scales=blocks)

    @property
    def _groups_per_block(self) -> int:
        return self.type.block_weights // self.scheme.group_size

    def _block_scales(self, linear: Tensor) -> Tensor:
        needed = self.needed_scales(self.grouped(linear)).unflatten(-1, (-1, self._groups_per_block)).amax(-1)
        stored = (needed / (self.largest_multiple * self.block_unit)).clamp_(min=SMALLEST_HALF).half()
        return (stored.float() * self.block_unit).repeat_interleave(self._groups_per_block, -1)


class SignedScaleQuantizer(GgmlQuantizer):
    """The levels reach further below zero than above. A negative scale gives that side to the positive weights."""

    has_signed_scales = True

    def __init__(self, scheme: Scheme) -> None:
        super().__init__(scheme)
        if self.type.name.startswith("IQ4"):
            self.element = IQ4_LEVELS
        else:
            self.element = SymmetricBytes() if scheme.bits == 8 else Integers(scheme.bits)
            self.zero_point = float(scheme.middle)
        self.factor_range = _SIGNED_RANGES[scheme.bits]
        self.factors = self.solver_factors(4)

    def needed_scales(self, groups: Tensor) -> Tensor:
        return self._spanning(groups)[..., 0].abs() * self.factor_range[1]

    def fit(self, groups: Tensor, outer: Tensor, factor: Tensor | float = 1.0) -> Grid:
        wanted = self._spanning(groups) * factor
        scale = self.storable(wanted.abs(), outer)
        scale = torch.where(wanted < 0, -scale, scale)
        return Grid(scale, torch.full_like(scale, self.zero_point))

    def _spanning(self, groups: Tensor) -> Tensor:
        """The scale that puts each group's largest magnitude on the lowest level."""
        low, high = self.extremes(groups)
        return torch.where(high > -low, high, low) / -self.reach[0]


class OffsetQuantizer(GgmlQuantizer):
    """`weight = code * scale - offset`, so a zero point is `offset / scale`, and need not be whole.

    A block's scale for the offsets is always `offset_unit` times its scale for the scales, so one outer scale serves.
    """

    def __init__(self, scheme: Scheme) -> None:
        super().__init__(scheme)
        self.element = OffsetIntegers(scheme.bits)
        self.offset_unit = float(scheme.middle) if self.largest_multiple else 1.0
        self.offset_range = (0.0, self.scale_range[1]) if self.largest_multiple else (HALF.lowest, HALF.highest)
        self.factor_range = _OFFSET_RANGES[scheme.bits]
        self.factors = self.solver_factors(4)

    def shifts(self, count: int) -> tuple[float, ...]:
        """By how many steps each candidate's grid is moved from the middle of the group. They are spread evenly."""
        return tuple(_LARGEST_SHIFT * (2 * ((0.5 + place * _GOLDEN_RATIO) % 1) - 1) for place in range(count))

    def needed_scales(self, groups: Tensor) -> Tensor:
        low, high = self.extremes(groups)
        widest = torch.maximum((high - low) / self.element.highest, -low / self.offset_unit)
        return widest[..., 0] * self.factor_range[1]

    def candidates(self, groups: Tensor, outer: Tensor, factors: tuple[float, ...]) -> Grid:
        by_candidate = (-1, *[1] * groups.ndim)
        factor = constants(factors, groups.device).view(by_candidate)
        return self.fit(groups, outer, factor, constants(self.shifts(len(factors)), groups.device).view(by_candidate))

    def fit(self, groups: Tensor, outer: Tensor, factor: Tensor | float = 1.0, shift: Tensor | float = 0.0) -> Grid:
        low, high = self.extremes(groups)
        top = self.element.highest
        scale = self.storable((high - low) / top * factor, outer)
        unit = outer[..., None] * self.offset_unit
        offset = (scale * (top / 2 + shift) - (high + low) / 2) / unit
        round_within_(offset, self.scale_type, *self.offset_range)
        return Grid(scale, offset.mul_(unit).div_(scale))
