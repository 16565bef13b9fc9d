"""Between rounded weights and the blocks of a GGUF tensor."""

from functools import cache

import torch
from torch import Tensor

from rayquant.formats.gguf import bit_fields
from rayquant.kernels.quantizers.codebooks import VECTOR_WEIGHTS, CodebookQuantizer, codewords
from rayquant.kernels.quantizers.ggml import OffsetQuantizer
from rayquant.kernels.quantizers.ggml_types import GgmlType
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.registry import quantizer_of

Numbers = dict[str, Tensor]
"""uint8 [blocks, count], by the names in `bit_fields`."""

# What is added to a signed multiple of the block's scale before it is stored.
_SCALE_BIASES = {"Q3_K": 32, "IQ4_XS": 32, "Q6_K": 128}
# These numbers are stored in two's complement instead.
_SIGNED_BYTES = {"Q8_0": "codes", "Q6_K": "scales"}
_SIGN_BIT = 128
_EXPONENT_BIAS = 127
_CHUNK_WEIGHTS = 1 << 21


def encode(weight: Quantized, ggml_type: GgmlType) -> Tensor:
    """[N, K] to uint8 [N, row bytes]."""
    rows, columns = weight.codes.shape
    octets = weight.codes.new_empty(rows, ggml_type.row_bytes(columns))
    for some in () if octets.is_meta else _chunks(rows, columns, octets.device):
        octets[some] = bit_fields.packed(_numbers_of(weight[some], ggml_type), ggml_type).view(-1, octets.shape[1])
    return octets


def decode(octets: Tensor, ggml_type: GgmlType, dtype: torch.dtype) -> Tensor:
    """uint8 [..., row bytes] to floats [..., K]."""
    rows = octets.reshape(-1, octets.shape[-1])
    columns = columns_of(rows.shape[1], ggml_type)
    weights = rows.new_empty(len(rows), columns, dtype=dtype)
    for some in _chunks(len(rows), columns, rows.device):
        numbers = bit_fields.unpacked(rows[some].reshape(-1, ggml_type.block_bytes), ggml_type)
        weights[some] = _values_of(numbers, ggml_type).view(-1, columns)
    return weights.view(*octets.shape[:-1], columns)


def columns_of(row_bytes: int, ggml_type: GgmlType) -> int:
    return row_bytes // ggml_type.block_bytes * ggml_type.block_weights


def _chunks(rows: int, columns: int, device: torch.device) -> list[slice]:
    """On a CPU, pieces that stay in its cache."""
    step = max(1, _CHUNK_WEIGHTS * (1 if device.type == "cpu" else 64) // columns)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _numbers_of(weight: Quantized, ggml_type: GgmlType) -> Numbers:
    quantizer = quantizer_of(ggml_type.scheme)
    codes = weight.codes.reshape(-1, ggml_type.block_weights)
    scales = weight.scales.float().reshape(len(codes), -1)
    offsets = weight.zeros.reshape(scales.shape) * scales
    numbers = {"codes": codes}
    if ggml_type.name == "MXFP4":
        numbers["exponent"] = (scales.log2().round_() + _EXPONENT_BIAS).clamp_(min=0).to(torch.uint8)
    elif weight.block_scales is None:
        numbers |= {"d": _half_bytes(scales), "min": _half_bytes(-offsets)}
    else:
        block = weight.block_scales.reshape(-1, 1)
        multiples = scales / block
        numbers["d"] = _half_bytes(block)
        if isinstance(quantizer, CodebookQuantizer):
            numbers |= _codeword_numbers(numbers.pop("codes"), quantizer)
            multiples = (multiples / quantizer.block_unit - 1) / 2
        if isinstance(quantizer, OffsetQuantizer):
            numbers["dmin"] = _half_bytes(block * quantizer.offset_unit)
            numbers["offsets"] = _whole(offsets / (block * quantizer.offset_unit))
        numbers["scales"] = _whole(multiples + _SCALE_BIASES.get(ggml_type.name, 0))
    return _with_signs_flipped(numbers, ggml_type)


def _values_of(stored: Numbers, ggml_type: GgmlType) -> Tensor:
    """float32 [blocks, groups, width]"""
    quantizer = quantizer_of(ggml_type.scheme)
    numbers = _with_signs_flipped(stored, ggml_type)
    scales = _half(numbers["d"]) if "d" in numbers else (numbers["exponent"].float() - _EXPONENT_BIAS).exp2_()
    if isinstance(quantizer, CodebookQuantizer):
        levels = _codeword_levels(numbers, quantizer)
        scales = scales * (2 * numbers["scales"] + 1) * quantizer.block_unit
    else:
        levels = quantizer.element.decode(numbers["codes"])
        if quantizer.zero_point:
            levels -= quantizer.zero_point
        if "scales" in numbers:
            scales = scales * (numbers["scales"].float() - _SCALE_BIASES.get(ggml_type.name, 0))
    values = quantizer.grouped(levels).mul_(scales[..., None])
    if "min" in numbers:
        values += _half(numbers["min"])[..., None]
    if "dmin" in numbers:
        values -= (_half(numbers["dmin"]) * numbers["offsets"])[..., None]
    return values


def _with_signs_flipped(numbers: Numbers, ggml_type: GgmlType) -> Numbers:
    name = _SIGNED_BYTES.get(ggml_type.name)
    return numbers | {name: numbers[name] ^ _SIGN_BIT} if name else numbers


def _codeword_numbers(codes: Tensor, quantizer: CodebookQuantizer) -> Numbers:
    levels = quantizer.element.decode(codes)
    table = codewords(quantizer.type.name, codes.device)
    keys, order = _sorted_keys(quantizer.type.name, codes.device)
    index = order[torch.searchsorted(keys, _keys(levels.abs().unflatten(-1, (-1, table.shape[1]))))]
    signs = (levels < 0).to(torch.uint8).unflatten(-1, (-1, VECTOR_WEIGHTS))
    return {
        "index": (index & 255).to(torch.uint8),
        "high index": (index >> 8).to(torch.uint8),
        "signs": (signs[..., :-1] if quantizer.kind.has_even_signs else signs).flatten(1),
    }


def _codeword_levels(numbers: Numbers, quantizer: CodebookQuantizer) -> Tensor:
    index = numbers["index"].int()
    if "high index" in numbers:
        index += 256 * numbers["high index"].int()
    signs = numbers["signs"]
    if quantizer.kind.has_even_signs:
        signs = signs.unflatten(1, (-1, VECTOR_WEIGHTS - 1))
        signs = torch.cat([signs, signs.sum(-1, keepdim=True, dtype=torch.uint8) & 1], -1).flatten(1)
    magnitudes = codewords(quantizer.type.name, index.device).index_select(0, index.flatten()).view(signs.shape)
    return magnitudes.addcmul_(magnitudes, signs.float(), value=-2)


@cache
def _sorted_keys(name: str, device: torch.device) -> tuple[Tensor, Tensor]:
    keys, order = _keys(codewords(name, device)).sort()
    return keys, order


def _keys(magnitudes: Tensor) -> Tensor:
    """One integer for each codeword [..., 4 or 8], whose magnitudes fit a byte each."""
    return magnitudes.to(torch.uint8).view(torch.int64 if magnitudes.shape[-1] == 8 else torch.int32)[..., 0]


def _whole(values: Tensor) -> Tensor:
    return values.round().to(torch.uint8)


def _half_bytes(values: Tensor) -> Tensor:
    return values.half().contiguous().view(torch.uint8)


def _half(octets: Tensor) -> Tensor:
    return octets.flatten().view(torch.float16).float()[:, None]
