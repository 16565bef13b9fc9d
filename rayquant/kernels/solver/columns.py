"""Round a batch of matrices column by column, each column making up for the errors of the others.

B matrices of N rows and K columns are held as [B, K, N], so that a column is contiguous.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rayquant.kernels.permute import take_rows, transposed
from rayquant.kernels.products import loose_dtype, of_slices
from rayquant.kernels.quantizers.integer import Grid, covering_grid, with_codes
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.kernels.solver.round_block import rounder_for

_BLOCK_COLUMNS = {"cpu": 128, "cuda": 64}
# The rows, over all candidates and matrices, for which a group stays in a CPU's cache.
_CPU_LANES = 8192


class ColumnSolver:
    """Holds `weight` [B, N, K] with its columns in `order` [B, K]. Groups stay on the original columns.

    A sweep rounds column j to the grid point nearest `target[j] + Σ feedback[j, i] error[i]`, for j = 0, 1, ...
    """

    def __init__(self, weight: Tensor, order: Tensor, scheme: Scheme) -> None:
        self.scheme, self.order = scheme, order
        self.round_block = rounder_for(weight.device)
        self.width = scheme.group_width(weight.shape[-1])
        self.groups = order // self.width
        self.target = take_rows(transposed(weight), order)
        self.error = torch.zeros_like(self.target, dtype=loose_dtype(weight.device))
        self.codes = torch.empty_like(self.target, dtype=torch.uint8)
        self.scales, self.zeros = weight.new_empty(2, len(weight), weight.shape[-1] // self.width, weight.shape[1])

    def use_grid(self, grid: Grid) -> None:
        self.scales, self.zeros = (transposed(values[..., 0]) for values in grid)

    def sweep(self, feedback: Tensor, *, revisit: bool = False) -> None:
        """The sum runs over earlier columns, and with `revisit` over later ones too, as the last sweep left them."""
        step = _BLOCK_COLUMNS[feedback.device.type]
        for start in range(0, self.target.shape[1], step):
            block = slice(start, start + step)
            wanted = self._wanted(feedback, block, revisit)
            scale, zero = take_rows(self.scales, self.groups[:, block]), take_rows(self.zeros, self.groups[:, block])
            levels, error = self.round_block(
                wanted, self.target[:, block], feedback[:, block, block], scale, zero, self.scheme
            )
            self.error[:, block], self.codes[:, block] = error, levels.add_(zero)

    def sweep_choosing_grids(self, feedback: Tensor, pivots: Tensor, shrinks: Sequence[float]) -> None:
        """Round each group under several grids at once, and keep for each row the one that really cost least.

        Missing what was wanted of column j by r costs `pivots[j] * r²`. `order` must keep each group together.
        """
        shrink = torch.tensor(shrinks).to(pivots.device, non_blocking=True).view(-1, 1, 1, 1)
        batch, columns, rows = self.target.shape
        step = max(1, _CPU_LANES // (len(shrinks) * rows)) if pivots.is_cpu else batch
        for block in (slice(start, start + self.width) for start in range(0, columns, self.width)):
            wanted = self._wanted(feedback, block)
            for some in (slice(start, start + step) for start in range(0, batch, step)):
                self._choose(some, block, wanted[some], feedback[some, block, block], pivots[some, block], shrink)

    def _choose(
        self, some: slice, block: slice, wanted: Tensor, feedback: Tensor, pivots: Tensor, shrink: Tensor
    ) -> None:
        batch, _, rows = wanted.shape
        # The candidates lie side by side, as more rows: [B, 1, candidates * N].
        grids = covering_grid(wanted.mT, self.scheme, shrink)
        scale, zero = (values.transpose(0, 1).reshape(batch, 1, -1) for values in grids)
        wanted, target = wanted.repeat(1, 1, len(shrink)), self.target[some, block].repeat(1, 1, len(shrink))
        levels, error = self.round_block(wanted, target, feedback, scale, zero, self.scheme)
        losses = pivots[:, None] @ wanted.addcmul_(levels, scale, value=-1).square_()
        winners = losses.view(batch, -1, rows).min(1, keepdim=True).indices
        best = winners * rows + torch.arange(rows, device=wanted.device)
        levels, error, scale, zero = (
            t.gather(2, best.expand(-1, t.shape[1], -1)) for t in (levels, error, scale, zero)
        )
        self.error[some, block], self.codes[some, block] = error, levels.add_(zero)
        group = self.groups[some, block.start, None, None].expand_as(scale)
        self.scales[some].scatter_(1, group, scale)
        self.zeros[some].scatter_(1, group, zero)

    def result(self) -> Quantized:
        grid = Grid(transposed(self.scales)[..., None], transposed(self.zeros)[..., None])
        return with_codes(transposed(take_rows(self.codes, self.order.argsort(-1))), grid, self.scheme)

    def _wanted(self, feedback: Tensor, block: slice, revisit: bool = False) -> Tensor:
        """With all errors but those that the block itself is about to make."""
        others = slice(None if revisit else block.start)
        shares = feedback[:, block, others].to(self.error.dtype, copy=True)
        if revisit:
            shares[..., block] = shares[..., block].triu(1)
        return self.target[:, block] + of_slices(shares, self.error[:, others])
