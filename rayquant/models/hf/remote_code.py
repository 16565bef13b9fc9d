"""Classes that come with a checkpoint. Importing them runs the publisher's code, so nothing does without consent."""

from collections.abc import Mapping
from typing import Any

from transformers.dynamic_module_utils import get_class_from_dynamic_module

from rayquant.errors import RayquantError, first_line
from rayquant.storage import Folder

_MODEL_CLASSES: dict[type, Any] = {}


def offers_code(settings: Mapping[str, Any]) -> bool:
    classes = settings.get("auto_map")
    return isinstance(classes, dict) and "AutoConfig" in classes


def import_config_class(folder: Folder, settings: Mapping[str, Any]) -> Any:
    """Also imports the model's class, for `model_class_of`."""
    classes = settings["auto_map"]
    if "AutoModelForCausalLM" not in classes:
        raise RayquantError(f"The code in {folder} offers no AutoModelForCausalLM.")
    try:
        with folder.locally(lambda name: name.endswith(".py")) as path:
            model = get_class_from_dynamic_module(classes["AutoModelForCausalLM"], path)
            # The model's own import of its config gives another class than a second import would.
            config = model.config_class
            if not config or config.__name__ != classes["AutoConfig"].rpartition(".")[2]:
                config = get_class_from_dynamic_module(classes["AutoConfig"], path)
    # The publisher's code can raise anything.
    except Exception as error:
        raise RayquantError(f"The code in {folder} cannot be imported ({first_line(error)}).") from None
    _MODEL_CLASSES[config] = model
    return config


def model_class_of(config: Any) -> Any:
    """None for a config of transformers' own."""
    return _MODEL_CLASSES.get(type(config))
