"""Matching a checkpoint's keys to the skeleton's tensors, from headers alone."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import Checkpoint
from rayquant.models.skeleton import Skeleton
from rayquant.models.structure import ExpertNames, Experts, LayerNames, LayerStructure, ModelNames

_EXPERT_KEY = re.compile(r"(?P<prefix>.+\.experts)\.(?P<expert>\d+)\.(?P<projection>\w+)\.(weight|bias)")
# Gate, up and down. The first spelling is the one that the engines ask for where the source stacks its experts.
_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Namer:
    """Turns keys on disk into names in memory, by transformers' own rules for the family."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton
        self.tensors = skeleton.model.state_dict()
        transforms = get_model_conversion_mapping(skeleton.model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

    def name_of(self, key: str) -> tuple[str, bool]:
        """The name that `key` is loaded into, and whether it is loaded as it is."""
        prefix = self.skeleton.model.base_model_prefix
        name, converter = rename_source_key(key, self._renamings, self._converters, prefix, self.tensors)
        if name not in self.tensors and key in self.tensors:
            return key, True
        return name, converter is None

    def stock_loader_stacks(self, names: ExpertNames) -> bool:
        """Whether transformers can load this family's experts from one linear each."""
        return self.name_of(f"{names.module(0, names.projections[-1])}.weight")[0] in self.tensors

    def match(self, checkpoint: Checkpoint, structures: Sequence[LayerStructure]) -> ModelNames:
        """Find every tensor that the model needs, and check its shape."""
        keys, converted, expert_prefixes = {}, set(), {}
        for key in checkpoint.weights:
            if (match := _EXPERT_KEY.fullmatch(key)) and match["expert"] != "0":
                continue
            name, as_is = self.name_of(key)
            if match:
                expert_prefixes[name.partition(".experts.")[0] + ".experts"] = match["prefix"]
            elif as_is:
                keys[name] = key
            else:
                converted.add(name)
        embedding, head = f"{self.skeleton.embedding_name}.weight", f"{self.skeleton.head_name}.weight"
        if getattr(self.skeleton.model.config, "tie_word_embeddings", False):
            for absent, twin in ((head, embedding), (embedding, head)):
                if absent not in keys and twin in keys:
                    keys[absent] = keys[twin]

        def key_of(name: str) -> str:
            if name in converted:
                raise RayquantError(f"{name} is stored in a form that has to be converted, which is not supported.")
            if name not in keys:
                raise RayquantError(f"The checkpoint has no tensor for {name}.")
            _check_shape(checkpoint, keys[name], tuple(self.tensors[name].shape))
            return keys[name]

        layers = []
        for index, (layer, structure) in enumerate(zip(self.skeleton.layers, structures, strict=True)):
            prefix, experts, expert_names = f"{self.skeleton.layers_name}.{index}.", structure.experts, None
            own = list(layer.state_dict())
            if experts:
                own = [name for name in own if not name.startswith(f"{experts.module}.")]
                if separate := expert_prefixes.get(prefix + experts.module):
                    expert_names = _separate_experts(checkpoint, separate, experts)
                else:
                    expert_names = _stacked_experts(layer.get_submodule(experts.module), prefix, experts, key_of)
            layers.append(LayerNames({name: key_of(prefix + name) for name in own}, expert_names))
        return ModelNames({name: key_of(name) for name in self.skeleton.outer_names()}, tuple(layers))


def projection_shapes(experts: Experts) -> list[tuple[int, int]]:
    """Rows and columns of one expert's projections, in the order of `ExpertNames.projections`."""
    return [*[(experts.width, experts.hidden)] * (1 + experts.gated), (experts.hidden, experts.width)]


def _separate_experts(checkpoint: Checkpoint, prefix: str, experts: Experts) -> ExpertNames:
    spelling = next((s for s in _SPELLINGS if f"{prefix}.0.{s[-1]}.weight" in checkpoint.weights), _SPELLINGS[0])
    names = ExpertNames(prefix, spelling if experts.gated else spelling[1:], {})
    for projection, shape in zip(names.projections, projection_shapes(experts), strict=True):
        for expert in range(experts.count):
            _check_shape(checkpoint, f"{names.module(expert, projection)}.weight", shape)
    return names


def _stacked_experts(module: Any, layer_prefix: str, experts: Experts, key_of: Callable[[str], str]) -> ExpertNames:
    stacks = {name: key_of(f"{layer_prefix}{experts.module}.{name}") for name in module.state_dict()}
    block = stacks["down_proj"].removesuffix(".weight").rpartition(".")[0].removesuffix(".experts")
    return ExpertNames(f"{block}.experts", _SPELLINGS[0] if experts.gated else _SPELLINGS[0][1:], stacks)


def _check_shape(checkpoint: Checkpoint, key: str, shape: tuple[int, ...]) -> None:
    if not (weight := checkpoint.weights.get(key)):
        raise RayquantError(f"The checkpoint has no tensor {key}.")
    # A packed linear's width may only be known once it is decoded.
    if weight.shape != shape and weight.shape != (*shape[:1], 0):
        raise RayquantError(f"{key} has the shape {list(weight.shape)}, and config.json implies {list(shape)}.")
    if weight.encoding == "plain" and weight.values.dtype in ("I8", "U8") and key.endswith("weight"):
        raise RayquantError(f"{key} holds 8-bit integers, which are not read.")
