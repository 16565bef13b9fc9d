"""Making a config small. Layers, heads and experts keep their numbers, so that the structure stays the model's."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from rayquant.models.hf.config import Config, setting

# The first pattern that matches a setting gives its most. All different, so that no two axes agree by accident.
_SIZES = {
    r"vocab_size(_per_layer_input)?|(decoder|unpadded)_vocab_size|ngram_vocab_size_base": 120,
    r".*shared.*intermediate_size": 40,
    r"moe_intermediate_size|expert_ffn_hidden_size": 24,
    r".*intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|n_inner|dff": 56,
    r"q_lora_rank": 28,
    r"kv_lora_rank": 20,
    r"o_lora_rank|hidden_size_per_layer_input": 12,
    # What selects among tokens or compresses them must have work to do on a short row.
    r"index_topk|indexer_budget|compress_rates": 4,
    r"index_topk_blocks|index_block_size": 2,
    r"(mamba_)?chunk_size": 8,
    r"(ssm_)?state_size|mamba_d_state|linear_(key_)?head_dim": 6,
    r"linear_value_head_dim|mamba_head_dim": 10,
}
_HEAD_WIDTH = 8


def shrunken_configs(config: Config) -> Iterator[Config]:
    """The smallest first. Many families tie other settings to the width of a head, or of the model."""
    for narrow_heads, narrow_model in ((True, True), (False, True), (False, False)):
        small = copy.deepcopy(config)
        text = small.get_text_config()
        settings = dict(vars(text))
        for name, value in settings.items():
            if most := next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None):
                setattr(text, name, _at_most(value, most))
        if getattr(text, "pad_token_id", None) is not None:
            text.pad_token_id = min(text.pad_token_id, 1)
        heads = setting(text, "num_attention_heads") or settings.get("num_heads", 8)
        if narrow_model and isinstance(heads, int):
            text.hidden_size = min(text.hidden_size, heads * _HEAD_WIDTH)
        if narrow_heads and settings.get("head_dim") and "qk_rope_head_dim" not in settings:
            text.head_dim = min(settings["head_dim"], _HEAD_WIDTH)
        if narrow_heads and "qk_nope_head_dim" in settings and "v_head_dim" in settings:
            _narrow_latent_heads(text)
        _fit_state_space_heads(text)
        _fit_rotary_sections(text, config.get_text_config())
        yield small


def _narrow_latent_heads(text: Config) -> None:
    """The rotary part of a head stays, since other settings depend on it."""
    text.qk_nope_head_dim = min(text.qk_nope_head_dim, 10)
    text.v_head_dim = min(text.v_head_dim, 14)
    if "qk_head_dim" in vars(text):
        text.qk_head_dim = text.qk_nope_head_dim + text.qk_rope_head_dim


def _fit_state_space_heads(text: Config) -> None:
    """Together they must be as wide as the expanded hidden states."""
    settings = vars(text)
    for heads, width, expand in (
        ("mamba_n_heads", "mamba_d_head", "mamba_expand"),
        ("num_heads", "head_dim", "expand"),
    ):
        if heads in settings and expand in settings and not settings.get("mamba_d_ssm"):
            setattr(text, width, max(1, int(settings[expand] * text.hidden_size) // settings[heads]))


def _fit_rotary_sections(text: Config, original: Config) -> None:
    """Multimodal positions split a head's frequencies into sections, which must add up to all of them."""
    rotary = vars(text).get("rope_parameters")
    sections = rotary.get("mrope_section") if isinstance(rotary, dict) else None
    if rotary and sections and _head_width(text) != _head_width(original):
        share, spare = divmod(sum(sections) * _head_width(text) // _head_width(original), len(sections))
        rotary["mrope_section"] = [share + (place < spare) for place in range(len(sections))]


def _head_width(text: Config) -> int:
    return int(vars(text).get("head_dim") or text.hidden_size // text.num_attention_heads)


def _at_most(value: Any, most: int) -> Any:
    if isinstance(value, dict):
        return {key: _at_most(member, most) for key, member in value.items()}
    if isinstance(value, list):
        return [_at_most(member, most) for member in value]
    return min(value, most) if type(value) is int else value
