"""From one linear for each expert back to the stacks that some families' checkpoints hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from rayquant.errors import RayquantError
from rayquant.models.weights.key_mapping import KeyMapper


def stack_member(module: Any, name: str, read: Callable[[int, str], Tensor]) -> Tensor:
    """One expert's slice of the parameter `name`. `read` gives a weight or bias of its gate or up (0, 1) or down."""
    leaf = "bias" if name.endswith("bias") else "weight"
    parts = [read(place, leaf) for place in ([-1] if name.startswith("down") else range(1 + module.has_gate))]
    member = torch.cat(parts) if module.is_concatenated else torch.stack(parts, 1).flatten(0, 1)
    return member.T if module.is_transposed and leaf == "weight" else member


def stack_on_disk(key_mapper: KeyMapper, key: str) -> str:
    """The name that the family's releases give a stack, which is also the one that the engines look for."""
    transforms = get_model_conversion_mapping(key_mapper.meta_model.model, add_legacy=False)
    renamings = (one for one in transforms if isinstance(one, WeightRenaming) and "experts" in one.target_patterns[0])
    key = rename_source_key(key, [one.reverse_transform() for one in renamings], [])[0]
    name, as_is = key_mapper.name_of(key)
    blank = key_mapper.tensors.get(name)
    if blank is None or not (as_is or key_mapper.converted([key], lambda _: blank)[name] is blank):
        raise RayquantError(f"The experts cannot be stacked again as {key} in a form that transformers reads.")
    return key
