"""The output's tensors, sizes and config, worked out from headers before any weight is read."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, cached_property

import torch

from rayquant.blueprint import Treatment
from rayquant.errors import RayquantError
from rayquant.events import LEFT_FLOAT, LinearRecord
from rayquant.formats.containers.safetensors import Entry
from rayquant.formats.declaration import Declaration, fused_name
from rayquant.formats.engines import GPTQMODEL, VLLM, Output, Shape, verdicts
from rayquant.formats.engines.refusals import is_made_to_fail
from rayquant.formats.registry import FORMATS, blank_tensors
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.models.hf.config import setting
from rayquant.models.hf.loader_checks import needs_float_weights
from rayquant.pipeline.planning.engine_names import spellings
from rayquant.pipeline.planning.model_info import Candidate, module_of, within_layer
from rayquant.pipeline.planning.module_table import Scope
from rayquant.pipeline.planning.stale_scales import stale_scale_cautions, stale_scales

Conversion = dict[str, Treatment | None]
"""The keys that one task decodes, and how it rounds them, if it does."""
_CONVERSION_WEIGHTS = 1 << 28
_WHOLE_ON_EACH_RANK = ("q_a_proj", "kv_a_proj_with_mqa")


class Layout:
    """Every weight of the source is quantized, passed through as it is stored, or decoded. Stale scales go."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.facts, self.settings = scope, scope.facts, scope.settings
        self._value_bytes, stored = getattr(torch, self.facts.dtype).itemsize, self.facts.checkpoint.weights
        self._origins = {f"{end.module}.weight": end.key for end in self.facts.ends if scope.end_schemes}
        self._weights = {**stored, **{key: stored[origin] for key, origin in self._origins.items()}}
        for key in stale_scales(self.facts):
            del self._weights[key]
        experts = (names.experts for layer, names in enumerate(self.facts.names.layers) if self._rounds_experts(layer))
        self._stacks = {key: names for names in experts if names for key in names.stacks.values()}
        self.passed: dict[str, Entry] = {}
        self._decoded: list[str] = []
        self._fp8: dict[str, tuple[int, int]] = {}
        for key, weight in self._weights.items():
            if key in self._stacks or (key.endswith(".weight") and module_of(key) in scope.quantized):
                continue
            if weight.encoding == "plain" and not weight.padding:
                self.passed[key] = weight.values
            elif scope.kept.get(module_of(key)) == "source":
                self._keep_fp8(module_of(key))
            else:
                self._decoded.append(key)

    @cached_property
    def conversions(self) -> dict[int | None, list[Conversion]]:
        """By layer, in pieces of bounded size."""
        extras = {f"{m}.weight": t for m, t in self.scope.quantized.items() if self.scope.candidates[m].layer is None}
        tasks: dict[int | None, list[Conversion]] = {}
        room: Counter[int | None] = Counter()
        for key, treatment in (dict.fromkeys(self._decoded) | extras).items():
            layer, size = self.facts.layer_of(module_of(key)), self._values(key)
            if size > room[layer] or layer not in tasks:
                tasks.setdefault(layer, []).append({})
                room[layer] = _CONVERSION_WEIGHTS
            tasks[layer][-1][key] = treatment
            room[layer] -= size
        return tasks

    @cached_property
    def module_bytes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        packed_bytes = cache(self._packed_bytes)
        for key, entry in self.passed.items():
            sizes[module_of(key)] += entry.nbytes
        for key in self._decoded:
            sizes[module_of(key)] += self._value_bytes * self._values(key)
        biased = {names.prefix for key, names in self._stacks.items() if key.endswith("bias")}
        for module, treatment in self.scope.quantized.items():
            candidate = self.scope.candidates[module]
            sizes[module] += packed_bytes(candidate.rows, candidate.columns, treatment.scheme)
            sizes[module] += self._value_bytes * candidate.rows * (candidate.experts in biased)
        return sizes

    @property
    def adapter_bytes(self) -> int:
        linears = (one for one in map(self.scope.candidates.__getitem__, self.scope.quantized) if one.layer is not None)
        return int(self._value_bytes * self.settings.adapter_rank * sum(one.rows + one.columns for one in linears))

    @cached_property
    def output_bytes(self) -> int:
        return self.module_bytes.total() + self.adapter_bytes

    @cached_property
    def declaration(self) -> Declaration:
        candidates, linears, experts = self.scope.candidates, dict[str, Scheme](), {}
        for module, treatment in self.scope.quantized.items():
            if prefix := candidates[module].experts:
                experts[prefix] = treatment.scheme
            else:
                linears |= dict.fromkeys(spellings(self.scope, module), treatment.scheme)
        floats, trees = self._float_modules()
        block = next(iter(self._fp8.values()), (128, 128))
        embedding, head = (
            spellings(self.scope, e.module) if e in self.scope.end_schemes else [] for e in self.facts.ends
        )
        return Declaration(self.scope.scheme, linears, experts, floats, trees, list(self._fp8), block, head, embedding)

    @property
    def quantization_config(self) -> dict | None:
        return FORMATS[self.settings.format].describe(self.declaration) if self.settings.rounding else None

    def final_config(self, records: Iterable[LinearRecord]) -> dict | None:
        """Which starved experts stay float is known only once they have been counted."""
        if not (floats := [record.module for record in records if record.fallback.startswith(LEFT_FLOAT)]):
            return self.quantization_config
        return FORMATS[self.settings.format].describe(
            replace(self.declaration, floats=[*self.declaration.floats, *floats])
        )

    @cached_property
    def for_engines(self) -> Output:
        facts = self.facts
        output = Output(
            self.settings.format,
            self.declaration,
            family=facts.namer.skeleton.text_config.model_type,
            model_type=facts.model_type,
            linears=self._kinds_by_storage(),
            conv1d=any(names.input_major for names in facts.names.layers),
            converts_floats=any(map(facts.namer.converts_as_weight, self.passed)),
            initialises_from_weights=needs_float_weights(facts.namer.skeleton, self.scope.layers),
            has_adapter=self.scope.has_adapter,
            shapes=self._served_shapes(),
            ranks=self.settings.tensor_parallel,
            float_linears=any(layer.skipped for layer in facts.layers)
            or any(self.scope.candidates[module].layer is not None for module in self.scope.kept),
        )
        if not (layers := [(index, names.experts) for index, names in enumerate(facts.names.layers) if names.experts]):
            return output
        first = layers[0][1]
        bias = f"{first.module(0, first.projections[-1])}.bias"
        return replace(
            output,
            float_experts=not all(self._rounds_experts(index) for index, _ in layers),
            single_float_experts=self.settings.starved_experts == "float",
            experts_load_singly=facts.namer.stock_loader_stacks(first),
            expert_names=first.projections,
            expert_biases="down_proj_bias" in first.stacks or bias in self._weights,
            has_fused_experts=self.scope.family.has_fused_experts and _can_be_fused(output),
            moe_blocks=frozenset(module_of(one.experts) for one in self.scope.candidates.values() if one.experts),
        )

    def engine_cautions(self) -> list[str]:
        output = self.for_engines
        limits = verdicts(output)
        cautions = list(stale_scale_cautions(self.facts))
        for engine, limit in limits.items():
            if not limit or (engine == GPTQMODEL and output.is_compressed_tensors):
                continue
            if limit.silent and not is_made_to_fail(engine, output):
                cautions.append(f"Do not load the result with {engine}, whose outputs would be wrong: {limit.reason}.")
            else:
                cautions.append(f"{engine} will not load the result: {limit.reason}.")
        if output.has_int8_inputs and not limits[VLLM]:
            cautions.append(
                "vLLM runs the result with 16-bit activations, "
                "unless it is given --linear-backend humming and VLLM_STRICT_QUANT_SCHEME=1."
            )
        return cautions

    def _kinds_by_storage(self) -> dict[str, set[str]]:
        """Group sizes are left out: they matter only to the kernels, which have limits of their own."""
        kinds: dict[str, set[str]] = {}
        for module in self.scope.candidates:
            if treatment := self.scope.quantized.get(module):
                storage = _storage_name(treatment.scheme)
            else:
                storage = "FP8 blocks" if module in self._fp8 else "float"
            prefix = "draft " if module in self.facts.extra_layers else ""
            kinds.setdefault(storage, set()).add(prefix + within_layer(module))
        return kinds

    def _served_shapes(self) -> frozenset[Shape]:
        fused: dict[str, list[Candidate]] = {}
        for module, treatment in self.scope.quantized.items():
            one = self.scope.candidates[module]
            if one.layer is not None and treatment.scheme.is_integer and (one.splits_columns or not one.experts):
                fused.setdefault(fused_name(module), []).append(one)
        key_heads = setting(self.facts.namer.skeleton.text_config, "num_key_value_heads")

        def part(one: Candidate) -> tuple[int, int]:
            leaf = one.name.rpartition(".")[2]
            if one.splits_columns or leaf in _WHOLE_ON_EACH_RANK:
                return one.rows, 1
            # With more ranks than key heads, each head is repeated.
            return one.rows, key_heads if leaf in ("k_proj", "v_proj") and isinstance(key_heads, int) else one.rows

        return frozenset(
            Shape(tuple(map(part, [first, *others])), first.columns, first.splits_columns, bool(first.experts))
            for first, *others in fused.values()
        )

    def _values(self, key: str) -> int:
        return math.prod(self.facts.checkpoint.shape(self._origins.get(key, key)))

    def _rounds_experts(self, layer: int) -> bool:
        experts = self.facts.layers[layer].experts
        return bool(experts and experts.module in self.scope.treatments[layer])

    def _keep_fp8(self, module: str) -> None:
        weight = self._weights[f"{module}.weight"]
        if weight.padding:
            raise RayquantError(f"{module} cannot be kept as it is, since it has to be widened; keep it float.")
        scales = weight.pieces.get("scales")
        is_fp8_blocks = weight.values.dtype == "F8_E4M3" and scales and scales.item_bytes > 1 and min(weight.block) > 1
        if not (scales and is_fp8_blocks) or {*self._fp8.values()} - {weight.block} or not self.settings.rounding:
            raise RayquantError(f"{module} cannot be kept as it is, since only FP8 with float block scales can.")
        if self.scope.candidates[module].experts:
            raise RayquantError(f"{module} cannot be kept as it is, since it is a routed expert; keep it float.")
        if weight.shape[1] % weight.block[1]:
            raise RayquantError(f"{module} cannot be kept as it is, since its columns do not fill whole FP8 blocks.")
        self._fp8[module] = weight.block
        self.passed |= {f"{module}.weight": weight.values, f"{module}.weight_scale": scales}

    def _float_modules(self) -> tuple[list[str], list[str]]:
        """Every module that a loader could take for a linear and that stays float, and the trees that hold no other."""
        facts, scope, skeleton = self.facts, self.scope, self.facts.namer.skeleton
        embedding = f"{skeleton.embedding_name}.weight"
        keys = (key for key in (*self.passed, *self._decoded) if key not in (embedding, facts.names.outer[embedding]))
        modules = {module_of(k) for k in keys if k.endswith(".weight") and len(self._weights[k].shape) == 2}
        trees = {scope.candidates[module].experts for module in scope.kept} - {""}
        trees |= set(facts.extra_layers.values()) - {facts.extra_layers.get(module) for module in scope.quantized}
        names = {skeleton.head_name, *facts.unsolved_linears} - {module_of(end.name) for end in scope.end_schemes}
        for module in modules - self._fp8.keys():
            routed = re.fullmatch(r"(.+\.experts)\.\d+\.\w+", module)
            if not {routed and routed[1], facts.extra_layers.get(module)} & trees:
                names |= set(spellings(scope, module))
        return sorted(names), sorted({name for tree in trees for name in self._tree_names(tree)})

    def _tree_names(self, tree: str) -> list[str]:
        draft = self.scope.family.draft_layer
        is_draft = tree in self.facts.extra_layers.values()
        if is_draft and draft and self.facts.layer_of(draft) is None:
            return [tree, draft]
        return [tree] if is_draft else spellings(self.scope, tree)

    def _packed_bytes(self, rows: int, columns: int, scheme: Scheme) -> int:
        if not self.settings.rounding:
            return int(self._value_bytes * rows * columns)
        tensors = blank_tensors(FORMATS[self.settings.format], rows, columns, scheme)
        return sum(tensor.nbytes for tensor in tensors.values())


def _storage_name(scheme: Scheme) -> str:
    if scheme.grid == "fp8":
        return "FP8 rows"
    traits = {"asymmetric": not scheme.symmetric, "by rows": scheme.group_size == -1, "A8": scheme.int8_inputs}
    return " ".join([f"int{scheme.bits}", *(trait for trait, holds in traits.items() if holds)])


def _can_be_fused(output: Output) -> bool:
    """vLLM's loader for that layout knows no zero points."""
    return output.format == "compressed-tensors" and all(scheme.symmetric for scheme in output.expert_schemes)
