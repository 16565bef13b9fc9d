"""`rotate` in one launch. A program keeps one group of a few tokens in registers through all the rounds."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_VALUES = 1024


@triton.jit(do_not_specialize=["tokens"])
def _rotate(  # type: ignore[no-untyped-def]
    values, turned, scales, partners, angles, tokens, columns, width, rounds, TOKENS: tl.constexpr, WIDTH: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    first = tl.program_id(1) * width
    column = first + tl.arange(0, WIDTH)
    inside = tl.arange(0, WIDTH) < width
    places = token[:, None] * columns + column[None, :]
    mask = (token < tokens)[:, None] & inside[None, :]
    tile = tl.load(values + places, mask=mask, other=0.0).to(tl.float32)
    tile *= tl.load(scales + column, mask=inside, other=0.0)[None, :]
    for turn in range(rounds):
        partner = tl.where(inside, tl.load(partners + turn * columns + column, mask=inside, other=0) - first, 0)
        angle = tl.load(angles + turn * columns + column, mask=inside, other=0.0)
        others = tl.gather(tile, tl.broadcast_to(partner[None, :], (TOKENS, WIDTH)), 1)
        tile = tile * tl.cos(angle)[None, :] + others * tl.sin(angle)[None, :]
    tl.store(turned + places, tile.to(turned.dtype.element_ty), mask=mask)


def rotate_groups(values: Tensor, scales: Tensor, partners: Tensor, angles: Tensor, width: int) -> Tensor:
    values, scales, partners, angles = (tensor.contiguous() for tensor in (values, scales, partners, angles))
    tokens, columns = values.shape
    turned = torch.empty_like(values)
    padded_width = triton.next_power_of_2(width)
    tile_tokens = max(1, _TILE_VALUES // padded_width)
    _rotate[triton.cdiv(tokens, tile_tokens), columns // width](
        *(values, turned, scales, partners, angles, tokens, columns, width, len(partners)),
        TOKENS=tile_tokens,
        WIDTH=padded_width,
    )
    return turned
