"""A source's scales for its KV cache and its activations. They fit neither an output's weights nor its config."""

import re
from collections.abc import Iterator

from rayquant.pipeline.planning.model_info import ModelInfo

_LEAF = re.compile(r"(q|k|v|kv|prob|input|output|activation)_(global_scale|scale|scale_ub|zero_point)")


def stale_scales(model_info: ModelInfo) -> set[str]:
    """Their keys. A tensor of such a name that the model itself has is none of them."""
    keys = (key for key in model_info.checkpoint.weights if _LEAF.fullmatch(key.rpartition(".")[2]))
    return {key for key in keys if model_info.key_mapper.name_of(key)[0] not in model_info.key_mapper.tensors}


def stale_scale_cautions(model_info: ModelInfo) -> Iterator[str]:
    config = model_info.checkpoint.quantization or {}
    inputs = (group.get("input_activations") for group in config.get("config_groups", {}).values())
    has_static_inputs = any(one and one.get("dynamic") is not True for one in inputs)
    is_declared = has_static_inputs or config.get("kv_cache_scheme") or config.get("activation_scheme") == "static"
    if is_declared or stale_scales(model_info):
        yield "The source's scales for its KV cache or its activations are left out, since they would no longer fit."
