"""What becomes of each tensor of the source: the recipe's rules, applied to a model."""

import difflib
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

from rayquant.blueprint import Treatment
from rayquant.errors import RayquantError
from rayquant.formats.declaration import fused_name
from rayquant.formats.registry import FORMATS
from rayquant.kernels.scheme import Scheme
from rayquant.methods.registry import METHODS
from rayquant.models.structure import LayerStructure, Site
from rayquant.pipeline.model_facts import Candidate, ModelFacts
from rayquant.rules import Rule
from rayquant.settings import GROUP_SIZES, Settings

_DEFAULT_GROUP_SIZES = (128, 64, 32)
# The streams whose statistics a job has, by what its own method calibrates on. Any Gram matrix serves gptq.
_SUPPLIES = {"nothing": {"rtn"}, "quantized": {"rtn", "gptq"}, "source": {"rtn", "gptq", "awq"}}


class Scope:
    """Making one refuses whatever the rules, the format or the engines cannot do."""

    def __init__(self, settings: Settings, facts: ModelFacts) -> None:
        self.settings, self.facts = settings, facts
        self.candidates = facts.candidates(extra_layers=settings.extra_layers == "rtn")
        rules = _matched_rules(settings, self.candidates)
        self.kept = {module: rule.keep for module, rule in rules.items() if rule.keep}
        chosen = {module: rule for module, rule in rules.items() if not rule.keep}
        if not chosen:
            raise RayquantError("The rules leave nothing to quantize.")
        defaulted = [module for module, rule in chosen.items() if not rule.group_size]
        group_size = self._group_size(settings.group_size, defaulted)
        self.scheme = Scheme(
            settings.bits, group_size, not settings.asymmetric, FORMATS[settings.format].scale_dtype(facts.dtype)
        )
        treat = cache(self._treatment)
        self.quantized = {module: treat(rule, self.candidates[module].layer is None) for module, rule in chosen.items()}
        self._check_shapes()
        self._check_fused()

    @cached_property
    def treatments(self) -> tuple[dict[str, Treatment], ...]:
        layers: list[dict[str, Treatment]] = [{} for _ in self.facts.layers]
        for module, treatment in self.quantized.items():
            if (candidate := self.candidates[module]).layer is not None:
                layers[candidate.layer][candidate.name] = treatment
        return tuple(layers)

    @cached_property
    def layers(self) -> tuple[LayerStructure, ...]:
        """With only the sites and folds that the rules leave any use for."""
        return tuple(replace(layer, sites=tuple(self._sites(index))) for index, layer in enumerate(self.facts.layers))

    def _sites(self, layer: int) -> Iterator[Site]:
        structure, names, treatments = self.facts.layers[layer], self.facts.names.layers[layer], self.treatments[layer]
        untouched = {linear.name for linear in structure.linears if self.kept.get(names.module(linear)) == "source"}
        for site in structure.sites:
            float_experts = site.feeds_experts and structure.lead_of(site) not in treatments
            own = replace(
                site,
                linears=tuple(linear for linear in site.linears if linear.name in treatments),
                floats=tuple(linear for linear in site.linears if linear.name not in treatments),
                feeds_experts=site.feeds_experts and not float_experts,
            )
            if own.linears or own.feeds_experts:
                touched = {site.fold.producer if site.fold else "", *(linear.name for linear in own.floats)}
                has_scales = METHODS[treatments[structure.lead_of(own)].method].channel_scales
                yield own if has_scales and not (float_experts or touched & untouched) else replace(own, fold=None)

    def _treatment(self, rule: Rule, is_extra: bool) -> Treatment:
        settings = self.settings
        own = settings.model_dump(include=set(Rule.model_fields)) | rule.model_dump(exclude_none=True)
        if own["method"] not in _SUPPLIES.get(METHODS[settings.method].calibrates_on, METHODS):
            raise RayquantError(
                f"The rule for {rule.match} needs statistics that a {settings.method} job does not take; "
                f"make {rule.method} the job's method, and give the other modules a rule."
            )
        grid = {"bits": own["bits"], "group_size": rule.group_size or self.scheme.group_size}
        scheme = replace(self.scheme, **grid, symmetric=not own["asymmetric"])
        return Treatment("rtn" if is_extra else own["method"], scheme, own["clip"], own["weight_term"])

    def _group_size(self, asked: int | None, modules: list[str]) -> int:
        """`asked` if it fits each module on each rank, or by default the largest that does."""
        ranks = self.settings.tensor_parallel
        widths = {module: self.candidates[module].columns_on_rank(ranks) for module in modules}
        common = math.gcd(*widths.values())
        for size in _DEFAULT_GROUP_SIZES if asked is None else [asked]:
            if size == -1 or common % size == 0:
                return size
        misfits = [module for module, columns in widths.items() if columns % size]
        fitting = [*(size for size in GROUP_SIZES if common % size == 0), -1]
        raise RayquantError(
            f"A group size of {size} does not divide the {widths[misfits[0]]} columns of {misfits[0]}"
            f"{f' on each of {ranks} ranks' if ranks > 1 else ''}"
            f"{f' and does not fit {len(misfits) - 1} more linears' if misfits[1:] else ''}; "
            f"the sizes that fit are {', '.join(map(str, fitting))}."
        )

    def _check_shapes(self) -> None:
        by_size: dict[int, list[str]] = {}
        for module, treatment in self.quantized.items():
            candidate, name = self.candidates[module], self.settings.format
            by_size.setdefault(treatment.scheme.group_size, []).append(module)
            if obstacle := FORMATS[name].obstacle(treatment.scheme.bits, candidate.rows, candidate.columns):
                raise RayquantError(f"The {name} format cannot hold {module}: {obstacle}.")
        for size, modules in by_size.items():
            self._group_size(size, modules)

    def _check_fused(self) -> None:
        first: dict[str, tuple[str, object]] = {}
        for module, candidate in self.candidates.items():
            treatment = self.quantized.get(module)
            fate = self.kept[module] if not treatment else treatment if candidate.experts else treatment.scheme
            other, wanted = first.setdefault(candidate.experts or fused_name(module), (module, fate))
            if fate != wanted:
                raise RayquantError(
                    f"The rules treat {other} and {module} differently, but vLLM and SGLang run them as one module, "
                    "and would not load the result."
                )


def _matched_rules(settings: Settings, candidates: dict[str, Candidate]) -> dict[str, Rule]:
    """The first rule that matches each module. The user's own come before a preset's, and each must match some."""
    rules = (*settings.all_rules, Rule(match="*"))
    patterns = [(re.compile(rule.pattern), rule) for rule in rules]
    for pattern, rule in patterns[: len(settings.rules) + bool(settings.preset)]:
        if not any(map(pattern.fullmatch, candidates)):
            kinds = {re.sub(r"\.\d+\.", ".*.", module) for module in candidates}
            names = [*kinds, *{f"*.{kind.rpartition('.')[2]}" for kind in kinds}]
            nearest = difflib.get_close_matches(rule.match, sorted(names), n=1, cutoff=0)[0]
            subject = f"rule for {rule.match!r}" if rule in settings.rules else f"preset {settings.preset}"
            raise RayquantError(f"The {subject} matches no linear; the nearest name is {nearest!r}.")
    return {module: next(rule for pattern, rule in patterns if pattern.fullmatch(module)) for module in candidates}
