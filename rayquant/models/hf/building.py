"""Building a model with no weights, and finding its parts."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from rayquant.errors import RayquantError, first_line
from rayquant.models.hf.config import Config
from rayquant.models.hf.remote_code import model_class_of
from rayquant.models.hf.tables import device_for


def build(config: Config, dtype: torch.dtype) -> Any:
    if config.is_encoder_decoder:
        raise RayquantError(f"This {config.model_type} model has an encoder, and only decoders are supported.")
    # A wrapper's own class has the names that its checkpoint uses; the causal LM may be the text model alone.
    wrapper = transformers.AutoModelForImageTextToText
    is_wrapper = config.get_text_config() is not config and type(config) in wrapper._model_mapping
    try:
        with torch.device("meta"):
            if own := model_class_of(config):
                return own._from_config(config, dtype=dtype)
            factory = wrapper if is_wrapper else transformers.AutoModelForCausalLM
            return factory.from_config(config, dtype=dtype, trust_remote_code=False)
    except Exception as error:
        raise RayquantError(
            f"The architecture {config.model_type} cannot be built as a causal language model ({first_line(error)})."
        ) from None


def find_layers(model: Any) -> tuple[str, nn.ModuleList]:
    """The list with the most weights, among the decoder's own if it has any."""
    in_decoder = set(model.get_decoder().children())
    towers = tuple(f"{name}." for name in _foreign_models(model))
    lists = {name: one for name, one in model.named_modules() if isinstance(one, nn.ModuleList) and len(one)}
    if not lists:
        raise RayquantError(f"The architecture {model.config.model_type} has no list of decoder layers.")

    def rank(name: str) -> tuple[bool, bool, int]:
        weights = sum(map(Tensor.numel, lists[name].parameters()))
        return lists[name] in in_decoder, not name.startswith(towers), weights

    best = max(lists, key=rank)
    return best, lists[best]


def _foreign_models(model: Any) -> list[str]:
    kinds = type(model.config), type(model.config.get_text_config())
    models = ((name, one) for name, one in model.named_modules() if isinstance(one, PreTrainedModel))
    return [name for name, one in models if type(one.config) not in kinds]


def towers_of(model: Any, layers_name: str) -> tuple[str, ...]:
    """The prefixes of what only images and sound pass through: models with other configs, and a wrapper's own parts."""
    towers = _foreign_models(model)
    if model.config.get_text_config() is not model.config:
        embedding_and_head = {*model.get_input_embeddings().modules(), *model.get_output_embeddings().modules()}
        decoder = f"{layers_name.rpartition('.')[0]}."
        outside = (name for name in model.state_dict() if not name.startswith(decoder))
        towers += [name for name in outside if model.get_submodule(name.rpartition(".")[0]) not in embedding_and_head]
    return tuple(f"{name}." for name in towers if not layers_name.startswith(f"{name}."))


def make_buffers(model: Any, towers: tuple[str, ...], device: torch.device) -> None:
    """Compute the buffers that no checkpoint holds, such as rotary frequencies."""

    def fill(name: str, module: nn.Module, owner: Any) -> bool:
        if name.startswith(towers):
            return False
        owner = module if isinstance(module, PreTrainedModel) else owner
        below = [fill(f"{name}{leaf}.", child, owner) for leaf, child in module.named_children()]
        for leaf in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(leaf)) is not None:
                # NaN exposes a buffer that the family's initialisation leaves out.
                blank = torch.nan if buffer.is_floating_point() else 0
                module._buffers[leaf] = torch.full_like(buffer, blank, device=device_for(module, device))
        # Some families fill a module's buffers when they are handed one of its ancestors.
        has_buffers = any(below) or bool(module._non_persistent_buffers_set)
        if has_buffers:
            owner._init_weights(module)
        return has_buffers

    fill("", model, model)
