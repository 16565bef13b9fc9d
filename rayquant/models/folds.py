"""Moving channel scales `s` into an input group's consumers, and `1 / s` into what produces its input."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rayquant.models.structure import Fold, InputGroup, LayerStructure

Scales = Mapping[str, Tensor]
"""Channel scales, by the input group's `input_module`."""


def folded(key: str, tensor: Tensor, structure: LayerStructure, scales: Scales) -> Tensor:
    """The layer's tensor `key` with every fold that touches it, in float32."""
    tensor = tensor.float()
    for input_group in structure.input_groups:
        if input_group.input_module in scales:
            tensor = fold_input_group(key, tensor, input_group, scales[input_group.input_module])
    return tensor


def fold_input_group(key: str, tensor: Tensor, input_group: InputGroup, scales: Tensor) -> Tensor:
    fold = input_group.fold
    assert fold
    if key in input_group.consumer_keys:
        return tensor * scales
    if key not in fold.keys:
        return tensor
    if fold.kind == "norm":
        offset = fold.offset if key.endswith(".weight") else 0.0
        return (tensor + offset) / _distinct(fold, scales) - offset
    divisors = scales.new_ones(fold.blocks, len(tensor) // fold.blocks)
    distinct = _distinct(fold, scales).reshape(fold.blocks, -1)
    divisors[:, -distinct.shape[1] :] = distinct**fold.power
    return tensor / divisors.view(-1, *[1] * (tensor.ndim - 1))


def fits(fold: Fold, columns: int, producer_rows: int) -> bool:
    """Whether a fold that was found on a small copy has a meaning at these sizes."""
    distinct, spare = divmod(columns, fold.repeat)
    if fold.kind == "norm":
        return not spare and distinct == producer_rows
    divides = not (spare or distinct % (fold.kv_heads * fold.blocks) or producer_rows % fold.blocks)
    return divides and distinct <= producer_rows


def touched_keys(input_group: InputGroup) -> tuple[str, ...]:
    """Every tensor that the input group's fold changes, if the layer has it."""
    return (*input_group.consumer_keys, *input_group.fold.keys) if input_group.fold else ()


def tied(fold: Fold, values: Tensor) -> Tensor:
    """Average per-channel `values` [..., K] over the channels that must share a scale."""
    heads = values.unflatten(-1, (fold.kv_heads, fold.repeat, -1))
    return heads.mean(-2, keepdim=True).expand_as(heads).flatten(-3)


def realisable(fold: Fold, scales: Tensor, norm_weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The scales that the norm really divides by, once its weight is rounded to `dtype`.

    A `1 + w` norm in bf16 would otherwise be off by 4% at a scale of 16.
    """
    gain = norm_weight.float() + fold.offset
    stored = (gain / _distinct(fold, scales) - fold.offset).to(dtype).float() + fold.offset
    effective = gain / stored
    return torch.where(effective.isfinite() & (effective > 0), effective, 1.0).repeat(fold.repeat)


def _distinct(fold: Fold, scales: Tensor) -> Tensor:
    """One for each of the producer's channels."""
    return scales.view(fold.kv_heads, fold.repeat, -1)[:, 0].flatten()
