"""`unpack` in one pass: each code is cut from the one or two words that hold it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_CODES = 1024


@triton.jit
def _unpack(words, codes, row_words, row_codes, BITS: tl.constexpr, CODES: tl.constexpr):  # type: ignore[no-untyped-def]
    tiles = tl.cdiv(row_codes, CODES)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * CODES + tl.arange(0, CODES)
    word = column * BITS // 32
    shift = column * BITS % 32
    stream = tl.load(words + row * row_words + word, mask=word < row_words, other=0).to(tl.int64)
    if 32 % BITS != 0:
        following = tl.load(words + row * row_words + word + 1, mask=word + 1 < row_words, other=0).to(tl.int64)
        stream = stream.to(tl.uint32).to(tl.int64) | (following << 32)
    code = (stream >> shift.to(tl.int64)) & ((1 << BITS) - 1)
    tl.store(codes + row * row_codes + column, code.to(tl.uint8), mask=column < row_codes)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    codes = words.new_empty(*words.shape[:-1], count, dtype=torch.uint8)
    _unpack[(words.shape[:-1].numel() * triton.cdiv(count, _TILE_CODES),)](
        words.contiguous(), codes, words.shape[-1], count, BITS=bits, CODES=_TILE_CODES
    )
    return codes
