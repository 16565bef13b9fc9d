"""The names by which the engines look for a module in an output's config."""

import re
from collections.abc import Container

from rayquant.formats.engines.families import Family, family_of
from rayquant.pipeline.planning.model_info import ModelInfo

_WRAPPED = re.compile(r"^(language_model\.model|model\.language_model)\.|^language_model\.")
_IN_LAYER = re.compile(r".*?\.\d+\.(?P<name>.+)")


def model_family(model_info: ModelInfo) -> Family:
    return family_of(model_info.key_mapper.meta_model.text_config.model_type)


def draft_name(model_info: ModelInfo, module: str) -> str | None:
    """What SGLang calls a module of the layer for multi-token prediction. None for any other module."""
    draft_layer = model_family(model_info).draft_layer
    is_extra = any(module.startswith(f"{root}.") for root in model_info.extra_roots)
    if draft_layer and is_extra and (in_layer := _IN_LAYER.fullmatch(module)):
        return f"{draft_layer}.{in_layer['name']}"
    return None


def spellings(model_info: ModelInfo, module: str, taken: Container[str]) -> list[str]:
    """Its name on disk first. `taken` has the names of the real linears, which a draft's module must not claim."""
    names = model_info.spellings(module)
    # SGLang builds some wrappers' text model under no prefix, and so does AutoModelForCausalLM.
    names += [_WRAPPED.sub(lambda match: "model." if match[1] else "", name) for name in names]
    names += model_family(model_info).aliases(module)
    in_draft = draft_name(model_info, module)
    if in_draft and in_draft not in taken:
        names.append(in_draft)
    return list(dict.fromkeys(names))
