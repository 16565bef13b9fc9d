"""An output's config.json: the source's, without anything that says how or where the source was stored."""

from typing import Any

from rayquant.formats.engines import Output
from rayquant.formats.engines.refusals import with_refusals
from rayquant.formats.json_files import encode_json

_STORAGE_KEYS = (
    "quantization_config",
    "quantize_config",
    "compression_config",
    "quantization",  # MLX's
    "expert_dtype",  # DeepSeek-V4's
    "transformers_weights",
)


def output_config(
    source_config: dict[str, Any], quantization: dict[str, Any] | None, output: Output | None, untied: bool = False
) -> bytes:
    config = _without_storage(source_config)
    for part in filter(None, (config, config.get("text_config"))):
        # Often a path on the machine that trained it. transformers sets it anew.
        part.pop("_name_or_path", None)
        if untied:
            part["tie_word_embeddings"] = False
    if quantization:
        config["quantization_config"] = quantization
    return encode_json(with_refusals(config, output))


def _without_storage(config: dict[str, Any]) -> dict[str, Any]:
    """Also in the configs of its parts, such as a vision tower's."""
    return {
        key: _without_storage(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _STORAGE_KEYS
    }
