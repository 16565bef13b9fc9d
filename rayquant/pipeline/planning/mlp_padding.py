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
from rayquant.formats.engines.limit_checks import only_misses_tiles, suits_sglangs_kernels
from rayquant.kernels.quantizers.scheme import FIXED_SCHEMES
from rayquant.models.forward.experts import find_experts
from rayquant.models.hf.config import load_config
from rayquant.models.hf.meta_model import MetaModel
from rayquant.pipeline.planning.model_info import ModelInfo, module_of, named_for, within_layer
from rayquant.pipeline.planning.module_table import ModuleTable
from rayquant.pipeline.planning.output_spec import OutputSpec
from rayquant.pipeline.planning.table_checks import DEFAULT_GROUP_SIZES, GroupMisfit
from rayquant.pipeline.planning.table_from_rules import table_from_rules
from rayquant.pipeline.source import Source
from rayquant.settings import Settings

_MARLIN_TILE_WIDTHS = (64, 128)
_WIDTH_KEYS = (
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "intermediate_size_mlp",
    "ffn_dim",
)


def fitted(settings: Settings, source: Source) -> tuple[Source, ModuleTable]:
    """The source as it is, or widened as little as lets a group size fit and, if none is asked for, SGLang load it."""
    source, model_info = named_for(settings.format, source)
    if settings.tensor_parallel == 1:
        return source, table_from_rules(settings, model_info)

    def in_slices_of(size: int) -> tuple[Source, ModuleTable]:
        unit = settings.tensor_parallel * math.lcm(size, *_group_sizes(settings))
        used = {linear.columns for linear in model_info.candidates().values() if linear.splits_columns}
        widths = {key: width + -width % unit for key, width in widths_of(source.config).items() if width in used}
        wider = widened(source, model_info, widths)
        return wider, table_from_rules(settings, model_info if wider is source else ModelInfo.of(wider))

    narrowest = source
    try:
        table = table_from_rules(settings, model_info)
    except GroupMisfit:
        narrowest, table = in_slices_of(settings.group_size or DEFAULT_GROUP_SIZES[-1])
    # vLLM pads by itself.
    is_for_vllm_alone = "vllm" in settings.engine and "sglang" not in settings.engine
    if settings.group_size or is_for_vllm_alone or not only_misses_tiles(OutputSpec(table).for_engines):
        return narrowest, table
    # A model that cannot be widened still serves in vLLM.
    with suppress(RayquantError):
        for wider, wider_table in map(in_slices_of, _MARLIN_TILE_WIDTHS):
            if suits_sglangs_kernels(OutputSpec(wider_table).for_engines):
                return wider, wider_table
    return narrowest, table


def _group_sizes(settings: Settings) -> list[int]:
    """Those that rules and named schemes fix."""
    names = (settings.scheme, *(rule.scheme for rule in settings.rules))
    by_name = [FIXED_SCHEMES[name].group_size for name in names if name and name in FIXED_SCHEMES]
    return [*by_name, *(rule.group_size or 1 for rule in settings.all_rules)]


def widths_of(config: Mapping[str, Any]) -> dict[str, int]:
    text = config.get("text_config") or config
    return {key: text[key] for key in _WIDTH_KEYS if isinstance(text.get(key), int)}


def widened(source: Source, model_info: ModelInfo, widths: Mapping[str, int]) -> Source:
    """The same object if none of `widths` is above the source's own."""
    before = widths_of(source.config)
    widths = {key: width for key, width in widths.items() if width > before.get(key, width)}
    if not widths:
        return source
    nested = source.config.get("text_config")
    config = source.config | ({"text_config": nested | widths} if nested else widths)
    wide_config = load_config(source.folder, config, source.trusted)
    meta_model = MetaModel(wide_config, model_info.key_mapper.meta_model.dtype, torch.device("cpu"))
    growths = [(before[key], width) for key, width in widths.items()]
    weights = model_info.checkpoint.weights
    # By kind, so that the layers which transformers ignores are widened like the others.
    kinds = {
        (within_layer(key), weights[key].shape): padding
        for layer in range(len(model_info.layers))
        for key, padding in _paddings(model_info, layer, meta_model.layers[layer], growths)
    }
    paddings = {}
    for key, weight in weights.items():
        is_in_a_layer = model_info.layer_of(key) is not None or module_of(key) in model_info.extra_layers
        if is_in_a_layer and (padding := kinds.get((within_layer(key), weight.shape))):
            paddings[key] = padding
    return replace(source, config=config, paddings=paddings)


def _paddings(
    model_info: ModelInfo, layer: int, wide: Any, growths: list[tuple[int, int]]
) -> Iterator[tuple[str, Padding]]:
    """By key on disk. `wide` is the layer at its new widths, and `growths` has each old width with its new one."""
    names = model_info.names.layers[layer]
    experts = model_info.layers[layer].experts
    narrow = model_info.key_mapper.meta_model.layers[layer]
    before = narrow.state_dict()
    after = wide.state_dict()

    def padding_of(name: str, is_interleaved: bool = False) -> Iterator[Padding]:
        """An axis that is several widths long, such as a fused gate and up's, is padded in each of them."""
        old = before[name].shape
        new = after[name].shape
        for axis in range(-len(old), 0):
            if old[axis] == new[axis]:
                continue
            blocks = [
                old[axis] // width
                for width, wider in growths
                if old[axis] % width == 0 and old[axis] * wider == new[axis] * width
            ]
            is_linear = len(old) > 1 or name.endswith("bias")
            is_rearranged = name in names.converted or names.keys.get(name) in names.input_major
            if not blocks or not is_linear or is_rearranged:
                raise RayquantError(f"No group size fits each rank, and {name} cannot be widened with zeros.")
            yield Padding(axis, 1 if is_interleaved else min(blocks), new[axis])

    for name, key in names.keys.items():
        yield from ((key, padding) for padding in padding_of(name))
    wide_experts = find_experts(wide)
    if not (experts and names.experts and wide_experts) or wide_experts.width == experts.width:
        return

    is_interleaved = not narrow.get_submodule(experts.module).is_concatenated
    for name, key in names.experts.stacks.items():
        for padding in padding_of(f"{experts.module}.{name}", is_interleaved):
            # Transposing swaps the axes -1 and -2.
            yield key, padding._replace(axis=-3 - padding.axis) if name in names.experts.transposed else padding
    *gate_and_up, down = (names.experts.module(0, projection) for projection in names.experts.projections)
    axes = {f"{down}.weight": -1}
    for module in gate_and_up:
        axes |= {f"{module}.weight": -2, f"{module}.bias": -1}
    for key, axis in axes.items():
        if key in model_info.checkpoint.weights:
            yield key, Padding(axis, 1, wide_experts.width)
