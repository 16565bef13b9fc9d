"""A linear's weight, kept as small as it is stored. Any rows of it can be decoded or multiplied alone."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from rayquant.formats.codecs.scaled_floats import ScaledFloats
from rayquant.kernels import int4, packing
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.tile_sizes import tile_sizes
from rayquant.runtime.rotation import InputRotation

# Past this many tokens it is quicker to decode the weights for an ordinary product.
_MOST_KERNEL_TOKENS = 256


class PackedWeight(nn.Module):
    words: Tensor

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.rows = rows
        self.columns = columns
        self.rotation: InputRotation | None = None
        """What inputs must pass through before `product`."""

    def decoded(self, rows: slice, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def product(self, inputs: Tensor, rows: slice) -> Tensor:
        """[tokens, K] times these rows, transposed."""
        return torch.cat([linear(inputs, self.decoded(chunk, inputs.dtype)) for chunk in self.chunks(rows)], 1)

    def chunks(self, rows: slice) -> Iterator[slice]:
        """Few enough rows to decode at once. An empty range is one chunk."""
        at_once = tile_sizes(self.words.device.type).decoded_weights
        step = max(1, at_once // self.columns // int4.BLOCK_ROWS) * int4.BLOCK_ROWS
        starts = range(rows.start, max(rows.stop, rows.start + 1), step)
        return (slice(start, min(start + step, rows.stop)) for start in starts)


class IntegerWeight(PackedWeight):
    """Any width and any groups, in plain torch."""

    scales: Tensor
    zeros: Tensor
    column_groups: Tensor | None
    row_scales: Tensor | None

    def __init__(self, weight: Quantized, bits: int) -> None:
        super().__init__(*weight.codes.shape)
        self.bits = bits
        self.register_buffer("words", packing.pack(weight.codes, bits))
        self.register_buffer("scales", weight.scales.contiguous())
        self.register_buffer("zeros", weight.zeros.contiguous())
        self.register_buffer("column_groups", weight.column_groups)
        self.register_buffer("row_scales", weight.row_scales)

    def decoded(self, rows: slice, dtype: torch.dtype) -> Tensor:
        if rows.start == rows.stop:
            return self.words.new_empty(0, self.columns, dtype=dtype)
        codes = packing.unpack(self.words[rows], self.bits, self.columns)
        row_scales = None if self.row_scales is None else self.row_scales[rows]
        return Quantized(codes, self.scales[rows], self.zeros[rows], self.column_groups, row_scales).dequantize(dtype)


class Int4Weight(PackedWeight):
    """In the layout of torch's own kernel, with rows padded to whole blocks."""

    grid: Tensor

    def __init__(self, weight: Quantized, group_size: int, dtype: torch.dtype) -> None:
        super().__init__(*weight.codes.shape)
        self.group_size = group_size
        padding = (0, 0, 0, -self.rows % int4.BLOCK_ROWS)
        scales = weight.scales.float()
        grid = torch.stack([scales, (8 - weight.zeros.float()) * scales], -1).transpose(0, 1)
        grid = grid.repeat_interleave(self.columns // group_size // len(grid), 0)
        self.register_buffer("words", int4.pack(pad(weight.codes, padding)))
        self.register_buffer("grid", pad(grid, padding).to(dtype).contiguous())

    def decoded(self, rows: slice, dtype: torch.dtype) -> Tensor:
        blocks, inside = whole_blocks(rows, int4.BLOCK_ROWS)
        codes = int4.unpack(int4.rows_of(self.words, blocks), self.columns)[inside]
        steps, middles = self.grid[:, rows].float().permute(2, 1, 0)[..., None]
        levels = codes.float().unflatten(1, (-1, self.group_size))
        return levels.mul_(steps).add_(middles - 8 * steps).flatten(1).to(dtype)

    def product(self, inputs: Tensor, rows: slice) -> Tensor:
        has_kernel = inputs.is_cpu or int4.group_size_for(self.group_size, inputs.dtype, inputs.device)
        if not (has_kernel and 0 < len(inputs) <= _MOST_KERNEL_TOKENS and rows.stop > rows.start):
            return super().product(inputs, rows)
        if rows.stop - rows.start == self.grid.shape[1]:
            return int4.product(inputs, self.words, self.group_size, self.grid.to(inputs.dtype))
        blocks, inside = whole_blocks(rows, int4.BLOCK_ROWS)
        grid = self.grid[:, blocks].to(inputs.dtype).contiguous()
        return int4.product(inputs, int4.rows_of(self.words, blocks), self.group_size, grid)[:, inside]

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """Another kind of device has another layout."""
        before = self.words
        super()._apply(fn, *args, **kwargs)
        if self.words.device.type != before.device.type:
            self.words = int4.pack(int4.unpack(before, self.columns).to(self.words.device))
        return self


class FloatWeight(PackedWeight):
    """FP8 or FP4 values, held as bytes so that casting the model leaves them alone."""

    scales: Tensor

    def __init__(self, stored: ScaledFloats, columns: int) -> None:
        super().__init__(len(stored.values), columns)
        self.kind = stored.values.dtype
        block_rows, self.block_columns = stored.block
        self.register_buffer("words", stored.values.view(torch.uint8))
        self.register_buffer("scales", stored.block_scales().float().repeat_interleave(block_rows, 0)[: self.rows])

    def decoded(self, rows: slice, dtype: torch.dtype) -> Tensor:
        if rows.start == rows.stop:
            return self.words.new_empty(0, self.columns, dtype=dtype)
        return ScaledFloats((1, self.block_columns), self.words[rows].view(self.kind), self.scales[rows]).decode(dtype)


def integer_weight(weight: Quantized, bits: int, dtype: torch.dtype) -> PackedWeight:
    """On torch's kernel if that can take it."""
    width = weight.codes.shape[1] // weight.scales.shape[1]
    group_size = int4.group_size_for(width, dtype, weight.codes.device)
    is_plain = bits == 4 and weight.column_groups is None and weight.row_scales is None
    packed = Int4Weight(weight, group_size, dtype) if is_plain and group_size else IntegerWeight(weight, bits)
    packed.rotation = InputRotation(weight.rotation) if weight.rotation else None
    return packed


def whole_blocks(rows: slice, size: int) -> tuple[slice, slice]:
    """The whole blocks that hold `rows`, and where those lie in them."""
    start = rows.start // size * size
    return slice(start, -(-rows.stop // size) * size), slice(rows.start - start, rows.stop - start)
