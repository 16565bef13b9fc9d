"""Codes of 1 to 8 bits as one little-endian bit stream of int32 words along the last axis.

Eight codes are handled at once as an int64, whose neighbouring fields are merged in three steps.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from rayquant.kernels.fast_path import Draws, FastPath


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., K] to int32 [..., ceil(K * bits / 32)], with a zero tail."""
    return PACK.on(codes.device, bits)(codes, bits)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """int32 [..., W] to the first `count` codes of each row, as uint8."""
    return UNPACK.on(words.device, bits)(words, bits, count)


def _pack(codes: Tensor, bits: int) -> Tensor:
    words = -(-codes.shape[-1] * bits // 32)
    if bits == 4:  # the usual width, in a third of the passes
        pairs = _reinterpret(_padded(codes, 8), torch.int16)
        return _reinterpret((pairs >> 4).bitwise_or_(pairs).to(torch.uint8), torch.int32)
    octets = _reinterpret(_padded(codes, 32), torch.int64)
    for width in _merged_widths(bits):
        used, mask = _field(width, bits)
        octets = (octets & mask).bitwise_or_((octets >> (width - used)).bitwise_and_(mask << used))
    stream = octets.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2)
    return _reinterpret(stream, torch.int32)[..., :words].contiguous()


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    if bits == 4:
        pairs = _reinterpret(words, torch.uint8).to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)[..., :count]
    stream = _reinterpret(_padded(words, bits), torch.uint8).unflatten(-1, (-1, bits))
    octets = _reinterpret(pad(stream, (0, 8 - bits)).flatten(-2), torch.int64)
    for width in reversed(_merged_widths(bits)):
        used, mask = _field(width, bits)
        octets = (octets & mask).bitwise_or_((octets << (width - used)).bitwise_and_(mask << width))
    return octets.view(torch.uint8)[..., :count]


def _merged_widths(bits: int) -> tuple[int, ...]:
    """Whole bytes have no gaps to close."""
    return (8, 16, 32) if bits < 8 else ()


def _field(width: int, bits: int) -> tuple[int, int]:
    """How many bits of a `width`-bit field hold codes, and a mask of those bits in every other field."""
    used = width // 8 * bits
    return used, sum(((1 << used) - 1) << shift for shift in range(0, 64, 2 * width))


def _padded(values: Tensor, multiple: int) -> Tensor:
    missing = -values.shape[-1] % multiple
    return pad(values, (0, missing)) if missing else values


def _reinterpret(values: Tensor, dtype: torch.dtype) -> Tensor:
    # Flat, because an axis of length 1 may have any stride, which `view(dtype)` refuses.
    return values.contiguous().view(-1).view(dtype).view(*values.shape[:-1], -1)


def _pack_trials(draws: Draws, bits: int) -> Iterator[tuple[Tensor, int]]:
    for count in (77, 1536):
        yield draws.integers(0, 1 << bits, 3, count, dtype=torch.uint8), bits


def _unpack_trials(draws: Draws, bits: int) -> Iterator[tuple[Tensor, int, int]]:
    for codes, _ in _pack_trials(draws, bits):
        yield _pack(codes, bits), bits, codes.shape[-1]


PACK = FastPath(_pack, "pack:pack", _pack_trials)
UNPACK = FastPath(_unpack, "unpack:unpack", _unpack_trials)
