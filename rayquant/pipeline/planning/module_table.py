"""What becomes of each tensor of the source: the recipe's rules, applied to a model."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property

from rayquant.blueprint import Treatment
from rayquant.errors import RayquantError
from rayquant.formats import adapter
from rayquant.formats.declaration import fused_name
from rayquant.formats.engines.families import SHARED_EXPERTS, Family, family_of
from rayquant.formats.engines.output import SGLANG
from rayquant.formats.engines.targets import targets
from rayquant.formats.registry import FORMATS
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.registry import METHODS, method_of
from rayquant.models.structure import LayerStructure, Site
from rayquant.pipeline.planning.model_info import Candidate, End, ModelFacts
from rayquant.settings import FP8_FORMAT, GROUP_SIZES, Settings
from rayquant.settings.rules import Rule, check_matching_time

DEFAULT_GROUP_SIZES = (128, 64, 32)
_GRID_OF_FORMAT = {FP8_FORMAT: "fp8", "qqq": "qqq"}
# The streams whose statistics a job has, by what its own method calibrates on. Any Gram matrix serves gptq.
_SUPPLIES = {"nothing": {"rtn"}, "quantized": {"rtn", "gptq"}, "source": {"rtn", "gptq", "awq"}}
_IN_LAYER = re.compile(r"(?P<layer>.*?\.\d+)\.(?P<name>.+)")


class GroupMisfit(RayquantError):
    """A group size does not divide some linear's columns, or their slice on a rank."""


class Scope:
    """Making one refuses whatever the rules, the format or the engines cannot do."""

    def __init__(self, settings: Settings, facts: ModelFacts) -> None:
        self.settings, self.facts, self.has_adapter = settings, facts, bool(settings.adapter_rank)
        self.candidates = facts.candidates(extra_layers=settings.extra_layers == "rtn")
        rules = self._with_family_rules(_matched_rules(settings, self.candidates))
        self.kept = {module: rule.keep for module, rule in rules.items() if rule.keep}
        chosen = {module: rule for module, rule in rules.items() if not rule.keep}
        if not chosen:
            raise RayquantError("The rules leave nothing to quantize.")
        chosen |= (ends := self._end_rules())
        group_size = self._group_size(settings.group_size, [m for m, rule in chosen.items() if not rule.group_size])
        self.scheme = Scheme(
            settings.bits,
            group_size,
            symmetric=not settings.asymmetric,
            scale_dtype=FORMATS[settings.format].scale_dtype(facts.dtype),
            grid=_GRID_OF_FORMAT.get(settings.format, "integer"),
            int8_inputs="qqq" in (settings.method, settings.format),
            rotations=settings.krot if settings.format == "paroquant" else 0,
        )
        treat = cache(self._treatment)
        self.quantized = {module: treat(rule, self.candidates[module].layer is None) for module, rule in chosen.items()}
        if self.scheme.int8_inputs:
            # vLLM has no W4A8 kernel for routed experts.
            experts = (module for module in chosen if self.candidates[module].experts and settings.format != "qqq")
            self.quantized |= {module: _weight_only(self.quantized[module]) for module in (*ends, *experts)}
        self._check_shapes()
        self._check_fused("The rules treat")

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

    @property
    def end_schemes(self) -> dict[End, Scheme]:
        """Of the embedding and the head, as far as they are quantized."""
        return {end: self.quantized[end.module].scheme for end in self.facts.ends if end.module in self.quantized}

    @cached_property
    def family(self) -> Family:
        return family_of(self.facts.namer.skeleton.text_config.model_type)

    def draft_name(self, module: str) -> str | None:
        """What SGLang calls a module of the layer for multi-token prediction."""
        in_layer = _IN_LAYER.fullmatch(module)
        if self.family.draft_layer and in_layer and in_layer["layer"].startswith(self._draft_roots):
            return f"{self.family.draft_layer}.{in_layer['name']}"
        return None

    @cached_property
    def _draft_roots(self) -> tuple[str, ...]:
        return tuple(set(self.facts.extra_layers.values()))

    def _must_stay_float(self, module: str) -> bool:
        """For one of the engines that the output is made for."""
        engines = set(targets(self.settings.engine))
        needed = (floats for floats in self.family.floats if engines & set(floats.engines))
        return any(floats.matches(module, self.settings.format) for floats in needed)

    def _with_family_rules(self, rules: dict[str, Rule]) -> dict[str, Rule]:
        """The family's needs come before a preset, and after the user's own rules."""
        rules, weights = dict(rules), self.facts.checkpoint.weights
        is_for_sglang = SGLANG in targets(self.settings.engine)
        routed = {one.experts: rules[module] for module, one in self.candidates.items() if one.experts}
        for module, rule in rules.items():
            if self.candidates[module].experts or rule in self.settings.rules:
                continue
            shared = SHARED_EXPERTS.fullmatch(module)
            if shared and is_for_sglang and self.family.always_fuses_shared:
                rules[module] = routed.get(f"{shared['block']}.experts", rule)
            elif self._must_stay_float(module) and not (rule.keep and weights[f"{module}.weight"].encoding == "plain"):
                rules[module] = Rule(match=module, keep="float")
        if is_for_sglang and self.facts.layer_of(self.family.draft_layer) is not None:
            # SGLang cannot tell the two apart in the config.
            for module, candidate in self.facts.candidates(extra_layers=True).items():
                if twin := rules.get(self.draft_name(module) or ""):
                    self.candidates[module], rules[module] = candidate, twin
        return rules

    def _end_rules(self) -> dict[str, Rule]:
        settings, (embedding, head), rules = self.settings, self.facts.ends, {}
        if settings.embedding_bits:
            if settings.format == FP8_FORMAT or any(layer.reads_embedding for layer in self.facts.layers):
                reason = "in FP8" if settings.format == FP8_FORMAT else "in a model whose layers read it too"
                raise RayquantError(f"The embedding cannot be quantized {reason}.")
            # vLLM's lookup ignores zero points.
            rules[embedding] = Rule(match=embedding.module, bits=settings.embedding_bits, asymmetric=False)
        if settings.head_bits:
            rules[head] = Rule(match=head.module, bits=settings.head_bits)
        self.candidates |= {end.module: self.facts.end_candidate(end) for end in rules}
        return {end.module: rule for end, rule in rules.items()}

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
        if own["method"] not in _SUPPLIES.get(method_of(settings).calibrates_on, METHODS):
            raise RayquantError(
                f"The rule for {rule.match} needs statistics that a {settings.method} job does not take; "
                f"make {rule.method} the job's method, and give the other modules a rule."
            )
        grid = {"bits": own["bits"], "group_size": rule.group_size or self.scheme.group_size}
        scheme = replace(self.scheme, **grid, symmetric=not own["asymmetric"])
        method = "rtn" if is_extra else own["method"]
        trains = method == settings.method and (settings.train or method == "tuned")
        treatment = Treatment(method, scheme, own["clip"], own["weight_term"], trains)
        return treatment if scheme.bits == 4 and scheme.symmetric else _weight_only(treatment)

    def _group_size(self, asked: int | None, modules: list[str]) -> int:
        """`asked` if it fits each module on each rank, or by default the largest that does."""
        ranks = self.settings.tensor_parallel
        widths = {module: _columns_on_rank(self.candidates[module], ranks) for module in modules}
        common = math.gcd(*widths.values())
        for size in DEFAULT_GROUP_SIZES if asked is None else [asked]:
            if size == -1 or common % size == 0:
                return size
        misfits = [module for module, columns in widths.items() if columns % size]
        fitting = [*(size for size in GROUP_SIZES if common % size == 0), -1]
        raise GroupMisfit(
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
            if obstacle := FORMATS[name].obstacle(treatment.scheme, candidate.rows, candidate.columns):
                raise RayquantError(f"The {name} format cannot hold {module}: {obstacle}.")
        for size, modules in by_size.items():
            self._group_size(size, modules)

    def _check_fused(self, subject: str) -> None:
        first: dict[str, tuple[str, object]] = {}
        for module, candidate in self.candidates.items():
            treatment = self.quantized.get(module)
            fate = self.kept[module] if not treatment else treatment if candidate.experts else treatment.scheme
            other, wanted = first.setdefault(candidate.experts or fused_name(module), (module, fate))
            if fate != wanted:
                raise RayquantError(
                    f"{subject} {other} and {module} differently, but vLLM and SGLang run them as one module, "
                    "and would not load the result."
                )


class StoredScope(Scope):
    """For `export`: the linears that a checkpoint has packed, with the schemes that they keep.

    Those that an engine needs as floats are decoded, unless the adapter has a part in them.
    """

    def __init__(self, settings: Settings, facts: ModelFacts, schemes: Mapping[str, Scheme]) -> None:
        self.settings, self.facts = settings, facts
        weights = facts.checkpoint.weights
        self.has_adapter = any(adapter.DOWN in weight.pieces for weight in weights.values())
        decoded = () if self.has_adapter else set(filter(self._must_stay_float, schemes))
        schemes = {module: scheme for module, scheme in schemes.items() if module not in decoded}
        ends = {end.module: facts.end_candidate(end) for end in facts.ends if end.module in schemes}
        roots = {facts.extra_layers.get(module) for module in schemes} | {None}
        found = facts.candidates(extra_layers=True).items()
        self.candidates = {module: one for module, one in found if facts.extra_layers.get(module) in roots} | ends
        for module in sorted(schemes.keys() - self.candidates.keys()):
            raise RayquantError(f"{module} is packed but is no linear of the text model, so only dense can take it.")
        self.kept = dict.fromkeys(self.candidates.keys() - schemes.keys(), "float")
        self.quantized = {module: Treatment("rtn", schemes[module]) for module in self.candidates if module in schemes}
        self.scheme = Counter(schemes.values()).most_common(1)[0][0]
        self._check_shapes()
        self._check_fused("The checkpoint treats")


def _weight_only(treatment: Treatment) -> Treatment:
    return replace(treatment, scheme=replace(treatment.scheme, int8_inputs=False))


def _columns_on_rank(candidate: Candidate, ranks: int) -> int:
    if not candidate.splits_columns:
        return candidate.columns
    if candidate.columns % ranks:
        raise GroupMisfit(f"The {candidate.columns} columns of {candidate.name} cannot be split over {ranks} ranks.")
    return candidate.columns // ranks


def _matched_rules(settings: Settings, candidates: dict[str, Candidate]) -> dict[str, Rule]:
    """The first rule that matches each module. The user's own come before a preset's, and each must match some."""
    check_matching_time(settings.rules, candidates)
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
