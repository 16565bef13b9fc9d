"""Round a batch of matrices column by column, each column making up for the errors of the others.

B matrices of N rows and K columns are held as [B, K, N], so that a column is contiguous.
"""

import torch
from torch import Tensor

from rayquant.kernels.grid import Grid, with_codes
from rayquant.kernels.quantized import Quantized
from rayquant.kernels.scheme import Scheme

BLOCK_COLUMNS = 64


class ColumnSolver:
    """Holds `weight` [B, N, K] with its columns in `order` [B, K]. Groups stay on the original columns."""

    def __init__(self, weight: Tensor, grid: Grid, order: Tensor, scheme: Scheme) -> None:
        self.scheme, self.grid, self.order = scheme, grid, order
        self.groups = order // scheme.group_width(weight.shape[-1])
        self.target = take_rows(transposed(weight), order)
        self.error = torch.zeros_like(self.target)
        self.codes = torch.empty_like(self.target, dtype=torch.uint8)

    def sweep(self, feedback: Tensor, *, revisit: bool = False) -> None:
        """Round column j to the grid point nearest `target[j] + Σ feedback[j, i] error[i]`, for j = 0, 1, ...

        The sum runs over earlier columns, and with `revisit` over the later ones too, as the last sweep left them.
        """
        scales, zeros = (transposed(values[..., 0]) for values in self.grid)
        for start in range(0, self.target.shape[1], BLOCK_COLUMNS):
            block = slice(start, start + BLOCK_COLUMNS)
            within = feedback[:, block, block]
            wanted = torch.baddbmm(self.target[:, block], feedback[:, block, :start], self.error[:, :start])
            if revisit:
                wanted.baddbmm_(feedback[:, block, start:].triu(1), self.error[:, start:])
            scale, zero = take_rows(scales, self.groups[:, block]), take_rows(zeros, self.groups[:, block])
            error = round_block(wanted, self.target[:, block], within, scale, zero, self.scheme)
            self.error[:, block], self.codes[:, block] = error, wanted.add_(zero)

    def result(self) -> Quantized:
        return with_codes(transposed(take_rows(self.codes, self.order.argsort(-1))), self.grid, self.scheme)


def round_block(
    wanted: Tensor, target: Tensor, feedback: Tensor, scale: Tensor, zero: Tensor, scheme: Scheme
) -> Tensor:
    """Sweep one block [B, columns, N]. Overwrites `wanted` with `code - zero`, and returns the errors."""
    error = target.clone(memory_format=torch.contiguous_format)
    values, errors, scales = wanted.unbind(1), error.unbind(1), scale.unbind(1)
    neighbours = feedback.diagonal(-1, 1, 2)[..., None].unbind(1)
    lows, highs = ((), ()) if scheme.symmetric else ((-zero).unbind(1), (scheme.top - zero).unbind(1))
    for column, value in enumerate(values):
        value.div_(scales[column]).round_()
        if scheme.symmetric:
            value.clamp_(-scheme.middle, scheme.middle - 1)
        else:
            value.clamp_(lows[column], highs[column])
        errors[column].addcmul_(value, scales[column], value=-1)
        done = column + 1
        if done == len(values):
            break
        # Each finished run of 2^k columns updates the next 2^k: one product a column, most of them tiny.
        run = done & -done
        if run == 1:
            values[done].addcmul_(errors[column], neighbours[column])
        else:
            ahead, behind = slice(done, done + run), slice(done - run, done)
            wanted[:, ahead].add_(torch.bmm(feedback[:, ahead, behind], error[:, behind]))
    return error


def take_rows(matrices: Tensor, rows: Tensor) -> Tensor:
    """`matrices[b, rows[b]]` for each b, as whole-row copies."""
    offsets = torch.arange(len(rows), device=rows.device)[:, None] * matrices.shape[1]
    return matrices.flatten(0, 1).index_select(0, (rows + offsets).flatten()).unflatten(0, rows.shape)


def transposed(matrices: Tensor) -> Tensor:
    return matrices.mT.contiguous()
