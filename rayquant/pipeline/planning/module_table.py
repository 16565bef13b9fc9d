"""What becomes of each linear of a model. The output's tensors and its config follow from this table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from rayquant.formats.engines.families import Family
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.recipe import CachedAttention, ModuleRecipe
from rayquant.methods.registry import METHODS
from rayquant.models.structure import InputGroup, LayerStructure
from rayquant.pipeline.planning.engine_names import model_family
from rayquant.pipeline.planning.kv_cache import cached_attentions
from rayquant.pipeline.planning.model_info import Candidate, EmbeddingOrHead, ModelInfo, module_of
from rayquant.settings import Settings

Keep = Literal["float", "source"]


@dataclass(frozen=True)
class ModuleRow:
    linear: Candidate
    fate: ModuleRecipe | Keep
    """How it is quantized, or how it is kept."""


@dataclass(frozen=True)
class ModuleTable:
    """`table_from_rules` and `table_from_checkpoint` fill one."""

    settings: Settings
    model_info: ModelInfo
    rows: Mapping[str, ModuleRow]
    """By the modules' names in the output."""
    scheme: Scheme
    """That of a module for which nothing else is said."""
    has_adapter: bool

    @cached_property
    def candidates(self) -> dict[str, Candidate]:
        return {module: row.linear for module, row in self.rows.items()}

    @cached_property
    def quantized(self) -> dict[str, ModuleRecipe]:
        return {module: row.fate for module, row in self.rows.items() if isinstance(row.fate, ModuleRecipe)}

    @cached_property
    def kept(self) -> dict[str, Keep]:
        return {module: row.fate for module, row in self.rows.items() if not isinstance(row.fate, ModuleRecipe)}

    @cached_property
    def moe_blocks(self) -> frozenset[str]:
        """The modules, on disk, that hold routed experts."""
        return frozenset(module_of(linear.experts) for linear in self.candidates.values() if linear.experts)

    @property
    def family(self) -> Family:
        return model_family(self.model_info)

    @cached_property
    def module_recipes(self) -> tuple[dict[str, ModuleRecipe], ...]:
        """For each layer, by the names within it."""
        layers: list[dict[str, ModuleRecipe]] = [{} for _ in self.model_info.layers]
        for module, module_recipe in self.quantized.items():
            linear = self.candidates[module]
            if linear.layer is not None:
                layers[linear.layer][linear.name] = module_recipe
        return tuple(layers)

    @property
    def embedding_and_head_schemes(self) -> dict[EmbeddingOrHead, Scheme]:
        """Of the embedding and the head, as far as they are quantized."""
        return {
            matrix: self.quantized[matrix.module].scheme
            for matrix in self.model_info.embedding_and_head
            if matrix.module in self.quantized
        }

    @cached_property
    def layers(self) -> tuple[LayerStructure, ...]:
        """With only the input groups and folds that the table leaves any use for."""
        return tuple(
            replace(layer, input_groups=tuple(self._input_groups(index)))
            for index, layer in enumerate(self.model_info.layers)
        )

    @cached_property
    def cached_attentions(self) -> dict[int, CachedAttention]:
        """By layer, those that get scales for their KV cache."""
        return cached_attentions(self.model_info) if self.settings.kv_cache and self.settings.rounding else {}

    def quantizes_experts(self, layer: int) -> bool:
        experts = self.model_info.layers[layer].experts
        return bool(experts and experts.module in self.module_recipes[layer])

    def _input_groups(self, layer: int) -> Iterator[InputGroup]:
        structure = self.model_info.layers[layer]
        names = self.model_info.names.layers[layer]
        module_recipes = self.module_recipes[layer]
        unchanged = {linear.name for linear in structure.linears if self.kept.get(names.module(linear)) == "source"}
        unchanged |= {name for name, module_recipe in module_recipes.items() if module_recipe.keeps_source}
        for input_group in structure.input_groups:
            has_float_experts = input_group.feeds_experts and structure.lead_of(input_group) not in module_recipes
            own = replace(
                input_group,
                linears=tuple(linear for linear in input_group.linears if linear.name in module_recipes),
                floats=tuple(linear for linear in input_group.linears if linear.name not in module_recipes),
                feeds_experts=input_group.feeds_experts and not has_float_experts,
            )
            if not (own.linears or own.feeds_experts):
                continue
            rescaled = {linear.name for linear in input_group.linears} | (
                {input_group.fold.producer} if input_group.fold else set()
            )
            method = METHODS[module_recipes[structure.lead_of(own)].method]
            can_fold = method.channel_scales and not has_float_experts and not rescaled & unchanged
            yield own if can_fold else replace(own, fold=None)
