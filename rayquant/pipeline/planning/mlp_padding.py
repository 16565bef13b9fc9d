"""Widening a model's MLPs with channels that are always zero, so that each rank's slice holds whole groups and tiles.

The source is widened as it is read, so nothing that follows needs to know.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from rayquant.errors import RayquantError
from rayquant.formats.containers.safetensors import Padding
from rayquant.formats.engines.limits import only_misses_tiles, suits_sglangs_kernels
from rayquant.models.forward.experts import find_experts
from rayquant.models.hf.config import load_config
from rayquant.models.hf.meta_model import Skeleton
from rayquant.pipeline.planning.model_info import ModelFacts, module_of, named_for, within_layer
from rayquant.pipeline.planning.module_table import DEFAULT_GROUP_SIZES, GroupMisfit, Scope
from rayquant.pipeline.planning.output_spec import Layout
from rayquant.pipeline.source import Source
from rayquant.settings import Settings

_WIDTH_KEYS = (
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "intermediate_size_mlp",
    "ffn_dim",
)


def fitted(settings: Settings, source: Source) -> tuple[Source, Scope]:
    """The source as it is, or widened as little as lets a group size fit and, if none is asked for, SGLang load it."""
    source, facts = named_for(settings.format, source)
    if settings.tensor_parallel == 1:
        return source, Scope(settings, facts)

    def in_slices_of(size: int) -> tuple[Source, Scope]:
        unit = settings.tensor_parallel * math.lcm(size, *(rule.group_size or 1 for rule in settings.all_rules))
        used = {candidate.columns for candidate in facts.candidates().values() if candidate.splits_columns}
        widths = {key: width + -width % unit for key, width in widths_of(source.config).items() if width in used}
        wider = widened(source, facts, widths)
        return wider, Scope(settings, facts if wider is source else ModelFacts.of(wider))

    try:
        least = source, Scope(settings, facts)
    except GroupMisfit:
        least = in_slices_of(settings.group_size or DEFAULT_GROUP_SIZES[-1])
    # vLLM pads by itself.
    is_for_vllm_alone = "vllm" in settings.engine and "sglang" not in settings.engine
    if settings.group_size or is_for_vllm_alone or not only_misses_tiles(Layout(least[1]).for_engines):
        return least
    # A model that cannot be widened still serves in vLLM.
    with suppress(RayquantError):
        for tiled in map(in_slices_of, (64, 128)):
            if suits_sglangs_kernels(Layout(tiled[1]).for_engines):
                return tiled
    return least


def widths_of(config: Mapping[str, Any]) -> dict[str, int]:
    text = config.get("text_config") or config
    return {key: text[key] for key in _WIDTH_KEYS if isinstance(text.get(key), int)}


def widened(source: Source, facts: ModelFacts, widths: Mapping[str, int]) -> Source:
    """The same object if none of `widths` is above the source's own."""
    before = widths_of(source.config)
    if not (widths := {key: width for key, width in widths.items() if width > before.get(key, width)}):
        return source
    nested = source.config.get("text_config")
    config = source.config | ({"text_config": nested | widths} if nested else widths)
    skeleton = Skeleton(
        load_config(source.folder, config, source.trusted), facts.namer.skeleton.dtype, torch.device("cpu")
    )
    growths = [(before[key], width) for key, width in widths.items()]
    weights = facts.checkpoint.weights
    # By kind, so that the layers which transformers ignores are widened like the others.
    kinds = {
        (within_layer(key), weights[key].shape): padding
        for layer in range(len(facts.layers))
        for key, padding in _paddings(facts, layer, skeleton.layers[layer], growths)
    }
    in_layers = (key for key in weights if facts.layer_of(key) is not None or module_of(key) in facts.extra_layers)
    paddings = {key: padding for key in in_layers if (padding := kinds.get((within_layer(key), weights[key].shape)))}
    return replace(source, config=config, paddings=paddings)


def _paddings(
    facts: ModelFacts, layer: int, wide: Any, growths: list[tuple[int, int]]
) -> Iterator[tuple[str, Padding]]:
    names, experts, narrow = facts.names.layers[layer], facts.layers[layer].experts, facts.namer.skeleton.layers[layer]
    before, after = narrow.state_dict(), wide.state_dict()

    def padding_of(name: str, is_interleaved: bool = False) -> Iterator[Padding]:
        """An axis that is several widths long, such as a fused gate and up's, is padded in each of them."""
        old, new = before[name].shape, after[name].shape
        for axis in (axis for axis in range(-len(old), 0) if old[axis] != new[axis]):
            fitting = [old[axis] // a for a, b in growths if old[axis] % a == 0 and old[axis] * b == new[axis] * a]
            is_linear = len(old) > 1 or name.endswith("bias")
            if not (fitting and is_linear) or name in names.converted or names.keys.get(name) in names.input_major:
                raise RayquantError(f"No group size fits each rank, and {name} cannot be widened with zeros.")
            yield Padding(axis, 1 if is_interleaved else min(fitting), new[axis])

    for name, key in names.keys.items():
        yield from ((key, padding) for padding in padding_of(name))
    if not (experts and names.experts and (wider := find_experts(wide))) or wider.width == experts.width:
        return
    is_interleaved = not narrow.get_submodule(experts.module).is_concatenated
    for name, key in names.experts.stacks.items():
        for padding in padding_of(f"{experts.module}.{name}", is_interleaved):
            yield key, padding._replace(axis=-3 - padding.axis) if name in names.experts.transposed else padding
    *firsts, down = (names.experts.module(0, projection) for projection in names.experts.projections)
    axes = {f"{down}.weight": -1} | {
        f"{m}.{leaf}": axis for m in firsts for leaf, axis in (("weight", -2), ("bias", -1))
    }
    yield from ((key, Padding(axis, 1, wider.width)) for key, axis in axes.items() if key in facts.checkpoint.weights)
