"""A model's config and tokenizer, as transformers reads them. Code that comes with a model is never run."""

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers

from rayquant.errors import RayquantError, first_line
from rayquant.storage import Folder

Config = Any
Tokenizer = Any

_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
_TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")


def load_config(folder: Folder, settings: dict[str, Any]) -> Config:
    """`settings` is the content of the folder's config.json."""
    transformers.logging.set_verbosity_error()
    family = _SAME_ARCHITECTURE.get(str(settings.get("model_type")), settings.get("model_type"))
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise RayquantError(
            f"{folder} has the model type {family!r}, an architecture that transformers "
            f"{transformers.__version__} does not know."
        )
    try:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "config.json").write_text(json.dumps(without_quantization(settings) | {"model_type": family}))
            return transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
    except Exception as error:
        raise RayquantError(f"{folder / 'config.json'} is not a valid {family} config ({first_line(error)}).") from None


def without_quantization(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if key == "text_config" and value else value
        for key, value in settings.items()
        if key != "quantization_config"
    }


def load_tokenizer(folder: Folder) -> Tokenizer:
    advice = "give rows of input_ids as calibration data instead"
    try:
        with folder.locally(lambda name: name.endswith(_TOKENIZER_SUFFIXES) and "safetensors" not in name) as path:
            tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:
        raise RayquantError(f"The tokenizer in {folder} cannot be loaded ({first_line(error)}); {advice}.") from None
    # Without its files, a family's tokenizer class still loads, with only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise RayquantError(f"{folder} has no tokenizer; {advice}.")
    return tokenizer


def vocabulary_size(config: Config) -> int:
    return int(config.get_text_config().vocab_size)


def context_length(config: Config) -> int | None:
    length: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length


def attention_heads(config: Config) -> int | None:
    heads = getattr(config.get_text_config(), "num_attention_heads", None)
    return heads if isinstance(heads, int) else None
