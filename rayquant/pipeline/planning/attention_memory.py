"""The memory of attention that grows with the square of a row's length."""

import torch

from rayquant.models.hf.config import Config, attention_heads, setting

# The scores, the masked scores, and the softmax's input and output.
_SCORE_COPIES = 4
# One for each stream, and the one that is being made.
_MASK_COPIES = 3
_INDEXER_SCORE_BYTES = 2 * 4


def attention_bytes_per_token(config: Config, dtype: torch.dtype, length: int) -> int:
    """In a row of `length` tokens. A fused kernel holds no scores, and no mask while attention is plainly causal."""
    text = config.get_text_config()
    spans = (setting(text, name) for name in ("sliding_window", "attention_chunk_size"))
    is_eager = text._attn_implementation == "eager"
    pair_bytes = _INDEXER_SCORE_BYTES * int(setting(text, "index_n_heads") or 0)
    if is_eager:
        pair_bytes += _SCORE_COPIES * dtype.itemsize * (attention_heads(config) or 1)
    if is_eager or any(isinstance(span, int) and span <= length for span in spans):
        pair_bytes += _MASK_COPIES * dtype.itemsize
    return pair_bytes * length
