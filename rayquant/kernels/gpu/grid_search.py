"""`search_weighted_grids` for a whole batch in one launch, with no tensor of rounding errors."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayquant.kernels.gpu.levels import nearest_level
from rayquant.kernels.quantizers.integer import Grid, candidate_grids, grouped
from rayquant.kernels.quantizers.scheme import Scheme

_TILE_GROUPS, _TILE_COLUMNS = 16, 128


@triton.jit
def _search(  # type: ignore[no-untyped-def]
    weight, energy, scales, zeros, best, groups, matrix_groups, row_groups, width, candidates, top,
    GROUPS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    inside, energy_group = group < groups, group // matrix_groups * row_groups + group % row_groups
    least, winner, places = tl.full([GROUPS], float("inf"), tl.float32), tl.zeros([GROUPS], tl.int32), group
    for candidate in range(candidates):
        step = tl.load(scales + places, mask=inside, other=1.0)[:, None]
        zero = tl.load(zeros + places, mask=inside, other=0.0)[:, None]
        loss = tl.zeros([GROUPS], tl.float32)
        for start in range(0, width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            mask = inside[:, None] & (column < width)
            value = tl.load(weight + group[:, None] * width + column, mask=mask, other=0.0)
            cost = tl.load(energy + energy_group[:, None] * width + column, mask=mask, other=0.0)
            error = nearest_level(value, step, zero, top) * step - value
            loss += tl.sum(cost * error * error, axis=1)
        winner = tl.where(loss < least, candidate, winner)
        least = tl.minimum(loss, least)
        places += groups
    tl.store(best + group, winner.to(tl.int64), mask=inside)


def search_weighted_grids(weight: Tensor, energy: Tensor, scheme: Scheme, shrinks: Sequence[float]) -> Grid:
    groups = grouped(weight.contiguous(), scheme)
    _, rows, row_groups, width = groups.shape
    scales, zeros = (values.contiguous() for values in candidate_grids(groups, scheme, shrinks))
    best = torch.empty_like(scales[:1], dtype=torch.int64)
    _search[(triton.cdiv(best.numel(), _TILE_GROUPS),)](
        *(groups, energy.contiguous(), scales, zeros, best),
        *(best.numel(), rows * row_groups, row_groups, width, len(shrinks), float(scheme.top)),
        GROUPS=_TILE_GROUPS,
        COLUMNS=min(_TILE_COLUMNS, triton.next_power_of_2(width)),
    )
    return Grid(scales.gather(0, best)[0], zeros.gather(0, best)[0])
