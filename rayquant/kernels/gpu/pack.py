"""`pack` in one pass: each word collects the codes that reach into it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_WORDS = 128


@triton.jit
def _pack(  # type: ignore[no-untyped-def]
    codes, words, total, row_codes, row_words, BITS: tl.constexpr, WORDS: tl.constexpr, CODES: tl.constexpr
):
    place = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    row = (place // row_words)[:, None]
    first_bit = (place % row_words * 32)[:, None]
    column = first_bit // BITS + tl.arange(0, CODES)[None, :]
    shift = column * BITS - first_bit
    mask = (place < total)[:, None] & (column < row_codes) & (shift < 32)
    code = tl.load(codes + row * row_codes + column, mask=mask, other=0).to(tl.int64)
    # A byte higher, since the first code may begin in the word before.
    word = tl.sum(code << (tl.minimum(shift, 32) + 8), axis=1) >> 8
    tl.store(words + place, word.to(tl.int32), mask=place < total)


def pack(codes: Tensor, bits: int) -> Tensor:
    words = codes.new_empty(*codes.shape[:-1], triton.cdiv(codes.shape[-1] * bits, 32), dtype=torch.int32)
    _pack[(triton.cdiv(words.numel(), _TILE_WORDS),)](
        *(codes.contiguous(), words, words.numel(), codes.shape[-1], words.shape[-1]),
        BITS=bits,
        WORDS=_TILE_WORDS,
        CODES=triton.next_power_of_2(32 // bits + (2 if 32 % bits else 0)),
    )
    return words
