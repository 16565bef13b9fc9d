"""GGUF's codebook types. The magnitudes of 4 or 8 neighbouring weights are one codeword, and their signs are apart."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from rayquant.kernels.quantizers.base import Grid
from rayquant.kernels.quantizers.elements import Element, Table
from rayquant.kernels.quantizers.ggml import GgmlQuantizer
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.kernels.tile_sizes import tile_sizes

VECTOR_WEIGHTS = 8
_ODD_MULTIPLES = Table(tuple(range(1, 32, 2)))


@dataclass(frozen=True)
class _Kind:
    block_unit: float
    has_even_signs: bool
    """Whether a vector's eighth sign is not stored, and makes the number of negative weights even."""
    usual_level: float
    """The root mean square of the levels, under the scale that suits Gaussian weights."""


_KINDS = {
    "IQ2_XXS": _Kind(1 / 8, has_even_signs=True, usual_level=22.5),
    "IQ2_XS": _Kind(1 / 8, has_even_signs=True, usual_level=23.3),
    "IQ2_S": _Kind(1 / 8, has_even_signs=False, usual_level=23.5),
    "IQ3_XXS": _Kind(1 / 4, has_even_signs=True, usual_level=28.0),
    "IQ3_S": _Kind(1.0, has_even_signs=False, usual_level=6.2),
}


@cache
def codewords(name: str, device: torch.device) -> Tensor:
    """float32 [entries, 4 or 8], in the order that a file numbers them. Not to be changed."""
    from gguf import quants  # Its import takes a while, and other types do not need it.

    table = getattr(quants, name)
    table.init_grid()
    return torch.tensor(table.grid[0, 0], dtype=torch.float32, device=device)


class CodebookQuantizer(GgmlQuantizer):
    """A code still stands for one weight's level, but only some vectors of them can be stored."""

    factor_range = (0.86, 1.14)
    largest_multiple = 31
    vector_weights = VECTOR_WEIGHTS

    def __init__(self, scheme: Scheme) -> None:
        super().__init__(scheme)
        self.kind = _KINDS[self.type.name]
        self.block_unit = self.kind.block_unit
        magnitudes = codewords(self.type.name, torch.device("cpu")).unique().tolist()
        self.element = Table((*(-magnitude for magnitude in reversed(magnitudes)), *magnitudes))
        self.factors = self.solver_factors(6)

    @property
    def scale_type(self) -> Element:
        return _ODD_MULTIPLES

    def solver_factors(self, count: int) -> tuple[float, ...]:
        """Fewer than elsewhere, since each costs a search of the codebook."""
        return tuple(torch.linspace(*self.factor_range, count // 2).tolist())

    def needed_scales(self, groups: Tensor) -> Tensor:
        return self._usual_scales(groups)[..., 0] * self.factor_range[1]

    def fit(self, groups: Tensor, outer: Tensor, factor: Tensor | float = 1.0) -> Grid:
        scale = self.storable(self._usual_scales(groups) * factor, outer)
        return Grid(scale, torch.zeros_like(scale))

    def nearest(self, groups: Tensor, grid: Grid) -> Tensor:
        values = groups / grid.scale
        costs = values.new_ones(1, VECTOR_WEIGHTS)
        return self.nearest_vectors(values.reshape(1, -1, VECTOR_WEIGHTS), costs).view(values.shape)

    def nearest_vectors(self, values: Tensor, costs: Tensor) -> Tensor:
        """The levels for `values` [B, N, 8], if squared errors count `costs` [B, 8] times."""
        is_negative = values < 0
        if self.kind.has_even_signs:
            cheapest = (values.abs() * costs[:, None]).min(-1, keepdim=True).indices
            is_odd = is_negative.sum(-1, keepdim=True) % 2 == 1
            is_negative.scatter_(-1, cheapest, is_negative.gather(-1, cheapest) ^ is_odd)
        signs = 1 - 2 * is_negative.to(values.dtype)
        table = codewords(self.type.name, values.device)
        parts = zip((values * signs).split(table.shape[1], -1), costs.split(table.shape[1], -1), strict=True)
        return torch.cat([table[_nearest_codewords(*part, table)] for part in parts], -1).mul_(signs)

    def _usual_scales(self, groups: Tensor) -> Tensor:
        """By the group's energy, unless that would clip its largest weight badly."""
        energy = groups.float().square().mean(-1, keepdim=True).sqrt_()
        peak = groups.abs().amax(-1, keepdim=True)
        return torch.maximum(energy / self.kind.usual_level, peak * (0.75 / self.element.highest))


def _nearest_codewords(magnitudes: Tensor, costs: Tensor, table: Tensor) -> Tensor:
    """[B, N]: the least `Σ cost (magnitude - codeword)²` is the largest entry of one product."""
    weighted = table * costs[:, None]
    terms = torch.cat([weighted, (weighted * table).sum(-1, keepdim=True) / -2], -1).mT.contiguous()
    inputs = torch.nn.functional.pad(magnitudes, (0, 1), value=1.0)
    best = torch.empty(inputs.shape[:2], dtype=torch.int64, device=inputs.device)
    step = max(1, tile_sizes(inputs.device.type).chunk_elements // len(table))
    if not inputs.is_cpu:
        for rows, own in zip(*(one.split(max(1, step // len(best)), 1) for one in (inputs, best)), strict=True):
            own.copy_((rows @ terms).argmax(-1))
        return best
    # NumPy's argmax is vectorised, and torch's is not.
    for matrix, matrix_terms, matrix_best in zip(inputs, terms, best.numpy(), strict=True):
        for start in range(0, len(matrix), step):
            (matrix[start : start + step] @ matrix_terms).numpy().argmax(-1, out=matrix_best[start : start + step])
    return best
