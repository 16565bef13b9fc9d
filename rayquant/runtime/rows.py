"""Some of a linear's output rows, without unpacking or copying the others."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rayquant.errors import RayquantError
from rayquant.kernels import int4
from rayquant.runtime.linear import PackedLinear
from rayquant.runtime.weights import whole_blocks

# optimum-quanto's kernels take whole multiples of this.
_QUANTO_ROWS = 128


def project_rows(module: nn.Module, inputs: Tensor, start: int, stop: int) -> Tensor:
    count = module.out_features if isinstance(module, PackedLinear | nn.Linear) else None
    if count is None:
        raise RayquantError(f"A {type(module).__name__} is not a linear.")
    if not 0 <= start <= stop <= count:
        raise RayquantError(f"The rows {start}:{stop} are not among the linear's {count}.")
    rows = slice(start, stop)
    if isinstance(module, PackedLinear):
        return module.project(inputs, rows)
    # Until it is frozen, one of optimum-quanto's linears quantizes its float weight on every use.
    quantized = getattr(module, "qweight", None)
    weight = module.weight if quantized is None else quantized
    bias = getattr(module, "bias", None)
    if getattr(module, "activation_qtype", None):
        raise RayquantError("Rows cannot be projected from a linear that quantizes its activations.")
    if start == stop:
        return inputs.new_empty(*inputs.shape[:-1], 0)
    if not (product := _QUANTO_PRODUCTS.get(type(weight).__name__)):
        return linear(inputs, _dense_rows(weight, rows), None if bias is None else bias[rows])
    outputs = product(weight, inputs.reshape(-1, inputs.shape[-1]), rows).reshape(*inputs.shape[:-1], stop - start)
    return outputs if bias is None else outputs + bias[rows]


def _dense_rows(weight: Any, rows: slice) -> Tensor:
    if type(weight) not in (Tensor, nn.Parameter):
        raise RayquantError(f"Rows cannot be projected from a {type(weight).__name__}.")
    selected: Tensor = weight[rows]
    return selected


def _generic(weight: Any, inputs: Tensor, rows: slice) -> Tensor:
    """A byte holds codes of groups that lie far apart: group `u` is in byte row `u % P`, at field `u // P`."""
    if weight.axis != 0:
        raise RayquantError("Rows cannot be projected from a weight that is quantized along its columns.")
    octets = weight._data._data
    bits = weight.qtype.bits
    groups_per_row = weight.shape[1] // octets.shape[1]
    span = slice(rows.start * groups_per_row, rows.stop * groups_per_row)
    groups = torch.arange(span.start, span.stop, device=octets.device)[:, None]
    codes = octets[groups[:, 0] % len(octets)].bitwise_right_shift_((groups // len(octets) * bits).to(torch.uint8))
    levels = codes.bitwise_and_((1 << bits) - 1).to(weight.dtype)
    scale = weight._scale[span]
    shift = weight._shift[span]
    values = levels.mul_(scale).sub_(shift) if shift.is_floating_point() else levels.sub_(shift).mul_(scale)
    return linear(inputs, values.view(-1, weight.shape[1]))


def _tinygemm(weight: Any, inputs: Tensor, rows: slice) -> Tensor:
    blocks, inside = whole_blocks(rows, _QUANTO_ROWS)
    words = int4.rows_of(weight._data._data, blocks)
    grid = weight._scale_shift[:, blocks].contiguous()
    return int4.product(inputs, words, weight._group_size, grid)[:, inside]


def _awq(weight: Any, inputs: Tensor, rows: slice) -> Tensor:
    """An int16 row holds four rows of codes."""
    blocks, inside = whole_blocks(rows, _QUANTO_ROWS)
    words = weight._data._data[blocks.start // 4 : blocks.stop // 4]
    scale, shift = (values[:, blocks].contiguous() for values in (weight._scale, weight._shift))
    sizes = {"rows": len(inputs), "out_cols": scale.shape[1], "in_cols": inputs.shape[1]}
    outputs: Tensor = torch.ops.quanto.gemm_f16i4_awq(
        inputs, words, scale, shift, **sizes, bits=4, group_size=weight._group_size
    )
    return outputs[:, inside]


# By the name of the class, so that optimum-quanto need not be installed.
_QUANTO_PRODUCTS = {"WeightQBitsTensor": _generic, "TinyGemmWeightQBitsTensor": _tinygemm, "AWQWeightQBitsTensor": _awq}
