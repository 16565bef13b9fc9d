"""Moving channel scales `s` into a site's consumers, and `1 / s` into what produces its input."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rayquant.models.structure import Fold, LayerStructure, Site

Scales = Mapping[str, Tensor]
"""A site's tap to its channel scales."""


def folded(key: str, tensor: Tensor, structure: LayerStructure, scales: Scales) -> Tensor:
    """The layer's tensor `key` with every fold that touches it, in float32."""
    tensor = tensor.float()
    for site in structure.sites:
        if site.tap in scales:
            tensor = fold_site(key, tensor, site, scales[site.tap])
    return tensor


def fold_site(key: str, tensor: Tensor, site: Site, scales: Tensor) -> Tensor:
    fold = site.fold
    assert fold
    if key in site.consumer_keys:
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


def touched_keys(site: Site) -> tuple[str, ...]:
    """Every tensor that the site's fold changes, if the layer has it."""
    return (*site.consumer_keys, *site.fold.keys) if site.fold else ()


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
