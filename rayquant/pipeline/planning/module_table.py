"""What becomes of each linear of a model. The output's tensors and its config follow from this table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from rayquant.formats.engines.families import Family
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.recipe import ModuleRecipe
from rayquant.methods.registry import METHODS
from rayquant.models.structure import LayerStructure, Site
from rayquant.pipeline.planning.engine_names import model_family
from rayquant.pipeline.planning.model_info import Candidate, End, ModelFacts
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
    facts: ModelFacts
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

    @property
    def family(self) -> Family:
        return model_family(self.facts)

    @cached_property
    def treatments(self) -> tuple[dict[str, ModuleRecipe], ...]:
        """For each layer, by the names within it."""
        layers: list[dict[str, ModuleRecipe]] = [{} for _ in self.facts.layers]
        for module, treatment in self.quantized.items():
            linear = self.candidates[module]
            if linear.layer is not None:
                layers[linear.layer][linear.name] = treatment
        return tuple(layers)

    @property
    def end_schemes(self) -> dict[End, Scheme]:
        """Of the embedding and the head, as far as they are quantized."""
        return {end: self.quantized[end.module].scheme for end in self.facts.ends if end.module in self.quantized}

    @cached_property
    def layers(self) -> tuple[LayerStructure, ...]:
        """With only the sites and folds that the table leaves any use for."""
        return tuple(replace(layer, sites=tuple(self._sites(index))) for index, layer in enumerate(self.facts.layers))

    def quantizes_experts(self, layer: int) -> bool:
        experts = self.facts.layers[layer].experts
        return bool(experts and experts.module in self.treatments[layer])

    def _sites(self, layer: int) -> Iterator[Site]:
        structure = self.facts.layers[layer]
        names = self.facts.names.layers[layer]
        treatments = self.treatments[layer]
        unchanged = {linear.name for linear in structure.linears if self.kept.get(names.module(linear)) == "source"}
        for site in structure.sites:
            has_float_experts = site.feeds_experts and structure.lead_of(site) not in treatments
            own = replace(
                site,
                linears=tuple(linear for linear in site.linears if linear.name in treatments),
                floats=tuple(linear for linear in site.linears if linear.name not in treatments),
                feeds_experts=site.feeds_experts and not has_float_experts,
            )
            if not (own.linears or own.feeds_experts):
                continue
            rescaled = {linear.name for linear in own.floats} | ({site.fold.producer} if site.fold else set())
            method = METHODS[treatments[structure.lead_of(own)].method]
            can_fold = method.channel_scales and not has_float_experts and not rescaled & unchanged
            yield own if can_fold else replace(own, fold=None)
