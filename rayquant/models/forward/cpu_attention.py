"""Causal attention on a CPU from plain products, at which torch is over twice as fast as with its fused kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_QUERIES = 128
_MOST_SCORES = 1 << 21


def use_chunked_attention() -> None:
    """For every model in this process, so only an actor calls this."""
    AttentionInterface.register("sdpa", attention)


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Whatever is not plain causal attention, or would gain nothing, is left to transformers."""
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    extras = attention_mask, options.get("position_bias"), options.get("softcap")
    is_plain = is_causal and not module.training and all(extra is None for extra in extras)
    rows, heads, length, _ = query.shape
    # In float16, scores could overflow.
    is_decoding = length == 1 and query.dtype != torch.float16
    is_prefill = length == key.shape[2] and query.dtype == torch.bfloat16
    if not (is_plain and query.is_cpu and (is_decoding or is_prefill)):
        stock: tuple[Tensor, None] = sdpa_attention_forward(module, query, key, value, attention_mask, **options)
        return stock
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    sharing = heads // key.shape[1]
    if is_decoding:
        # Only self-sampling comes here, for which scores in bfloat16 do, as they do in transformers' eager attention.
        # With the keys on the left, they need not be transposed on their way from the cache.
        scores = (key @ query.reshape(rows, -1, sharing, query.shape[-1]).mT).mT.contiguous().mul_(scaling)
        return (scores.softmax(-1) @ value).view(rows, 1, heads, -1), None
    result = query.new_empty(rows, length, key.shape[1], sharing, value.shape[-1])
    step = max(1, _MOST_SCORES // (sharing * _QUERIES * length))
    for row in range(rows):
        for some in (slice(start, start + step) for start in range(0, key.shape[1], step)):
            queries = query[row].unflatten(0, (-1, sharing))[some].transpose(1, 2)
            _attend(queries, key[row, some], value[row, some], scaling, result[row, :, some].transpose(0, 1))
    return result.flatten(2, 3), None


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scaling: float, result: Tensor) -> None:
    """`queries` and `result` are [heads of keys, length, heads that share each, width]. Scores stay in float32."""
    queries, keys = (one.to(torch.float32, memory_format=torch.contiguous_format) for one in (queries, keys))
    keys = keys * scaling
    values = values.contiguous()
    future = torch.full((_QUERIES, _QUERIES), -torch.inf).triu_(1)[:, None]
    for start in range(0, keys.shape[1], _QUERIES):
        stop = min(start + _QUERIES, keys.shape[1])
        count = stop - start
        scores = queries[:, start:stop].flatten(1, 2) @ keys[:, :stop].mT
        scores.unflatten(1, (count, -1))[..., start:] += future[:count, :, :count]
        result[:, start:stop] = (scores.softmax(-1).to(values.dtype) @ values[:, :stop]).unflatten(1, (count, -1))
