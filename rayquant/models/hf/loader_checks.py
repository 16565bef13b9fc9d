"""What transformers' own loader can do with a family once its linears are packed."""

from collections.abc import Sequence
from typing import NoReturn

from torch import nn
from transformers import AutoModelForImageTextToText, PreTrainedModel

from rayquant.errors import RayquantError
from rayquant.models.hf.config import Config
from rayquant.models.hf.meta_model import MetaModel
from rayquant.models.structure import LayerStructure


def needs_float_weights(meta_model: MetaModel, structures: Sequence[LayerStructure]) -> bool:
    """The loader runs the family's initialisation on every module, and some reach for a packed linear's `weight`."""
    models = (one for one in meta_model.model.modules() if isinstance(one, PreTrainedModel))
    *_, owner = (one for one in models if meta_model.layers in one.modules())
    for structure, index in {structure: index for index, structure in enumerate(structures)}.items():
        layer = meta_model.blank_layer(index)
        for linear in structure.linears:
            del layer.get_submodule(linear.name).weight
        try:
            layer.apply(owner._init_weights)
        except AttributeError:
            return True
    return False


def is_multimodal(config: Config) -> bool:
    """AutoModelForCausalLM does not load such a model whole."""
    return config.get_text_config() is not config and type(config) in AutoModelForImageTextToText._model_mapping


def refuse_saving(model: nn.Module) -> None:
    """transformers would write packed modules under names and in layouts that no loader reads."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.save_pretrained = _not_saved


def _not_saved(*_: object, **__: object) -> NoReturn:
    raise RayquantError(
        "A model from rayquant.load cannot be saved; copy the checkpoint's folder, "
        "or convert it with `rayquant export CHECKPOINT NEW --format dense`."
    )
