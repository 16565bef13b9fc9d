"""A model's config and tokenizer, as transformers reads them. Code that comes with a model is never run."""

from typing import Any

import transformers

from rayquant.errors import RayquantError, first_line
from rayquant.storage import Folder

Config = Any
Tokenizer = Any


def load_config(folder: Folder, settings: dict[str, Any]) -> Config:
    """`settings` is the content of the folder's config.json."""
    transformers.logging.set_verbosity_error()
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise RayquantError(
            f"{folder} has the model type {family!r}, an architecture that transformers "
            f"{transformers.__version__} does not know."
        )
    try:
        return transformers.AutoConfig.from_pretrained(folder.path, trust_remote_code=False)
    except Exception as error:
        raise RayquantError(f"{folder / 'config.json'} is not a valid {family} config ({first_line(error)}).") from None


def load_tokenizer(folder: Folder) -> Tokenizer:
    advice = "give rows of input_ids as calibration data instead"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder.path, trust_remote_code=False)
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
