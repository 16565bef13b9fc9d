"""A model's config and tokenizer, as transformers reads them. Code that comes with a model runs only if `trusted`."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from rayquant.errors import RayquantError, first_line
from rayquant.models import remote_code
from rayquant.storage import Folder

Config = Any
Tokenizer = Any

_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
_TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")


def load_config(folder: Folder, settings: dict[str, Any], trusted: bool = False) -> Config:
    """`settings` is the content of the folder's config.json. A family that transformers has never needs code."""
    transformers.logging.set_verbosity_error()
    family = _SAME_ARCHITECTURE.get(str(settings.get("model_type")), settings.get("model_type"))
    if isinstance(family, str) and family in transformers.CONFIG_MAPPING:
        reader = partial(transformers.AutoConfig.from_pretrained, trust_remote_code=False)
    elif trusted and remote_code.offers_code(settings):
        reader = remote_code.import_config_class(folder, settings).from_pretrained
    else:
        advice = "; to run the code that comes with it, pass --trust-remote-code" * remote_code.offers_code(settings)
        raise RayquantError(
            f"{folder} has the model type {family!r}, an architecture that transformers "
            f"{transformers.__version__} does not know{advice}."
        )
    try:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "config.json").write_text(json.dumps(without_quantization(settings) | {"model_type": family}))
            config = reader(scratch)
        config.get_text_config()  # raises if there are several
        return config
    except Exception as error:
        raise RayquantError(f"{folder / 'config.json'} is not a valid {family} config ({first_line(error)}).") from None


def without_quantization(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if key == "text_config" and value else value
        for key, value in settings.items()
        if key != "quantization_config"
    }


def load_tokenizer(folder: Folder, trusted: bool = False) -> Tokenizer:
    advice = "give rows of input_ids as calibration data instead"
    try:
        with folder.locally(lambda name: name.endswith(_TOKENIZER_SUFFIXES) and "safetensors" not in name) as path:
            tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trusted)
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
    return length if length and length > 0 else None


def attention_heads(config: Config) -> int | None:
    heads = setting(config.get_text_config(), "num_attention_heads")
    return heads if isinstance(heads, int) else None


def setting(config: Config, name: str) -> Any:
    """None also for a setting that differs from layer to layer, which a config refuses to give."""
    try:
        return getattr(config, name, None)
    except (RuntimeError, ValueError):
        return None
