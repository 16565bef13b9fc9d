"""A checkpoint's codes, scales and zero points in another format. Whatever would change a weight is refused."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import spec_of
from rayquant.formats.engines.targets import check_targets
from rayquant.formats.registry import FORMATS, blank_tensors, format_of
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.pipeline.output import expert_fusion
from rayquant.pipeline.output.export_dense import decoded_tensor
from rayquant.pipeline.output.weight_files import LazyTensor, as_bytes, copied
from rayquant.pipeline.planning.model_info import ModelFacts, module_of
from rayquant.pipeline.planning.module_table import StoredScope
from rayquant.pipeline.planning.output_spec import Layout
from rayquant.settings import Settings, parse

_CPU = torch.device("cpu")
_READERS = 8


class Repacking:
    """Making one reads every scale and zero point but no code, so that a refusal comes before anything is written."""

    def __init__(self, facts: ModelFacts, name: str, engines: Sequence[str] = ()) -> None:
        self.checkpoint, self.name, self.format = facts.checkpoint, name, FORMATS[name]
        self.scale_dtype = self.format.scale_dtype(facts.dtype)
        for key, weight in self.checkpoint.weights.items():
            if weight.encoding not in ("plain", "integers"):
                raise RayquantError(f"{key} holds FP8 or FP4 values, which only the dense format can take unchanged.")
        config = self.checkpoint.quantization or {}
        if config.get("kv_cache_scheme") or any(
            g.get("input_activations") for g in config.get("config_groups", {}).values()
        ):
            raise RayquantError("The checkpoint also quantizes activations, which an export would no longer declare.")
        modules = [module_of(key) for key, weight in self.checkpoint.weights.items() if weight.encoding == "integers"]
        if not modules:
            raise RayquantError("The checkpoint holds no quantized linear, so there is nothing to convert.")
        with ThreadPoolExecutor(_READERS) as threads:
            self.schemes = self._with_symmetry(dict(zip(modules, threads.map(self._stored, modules), strict=True)))
        self.layout = Layout(StoredScope(parse(Settings, {"format": name, "engine": engines}), facts, self.schemes))
        check_targets(engines, self.layout.for_engines)
        self.config, self._latest = self.layout.quantization_config, threading.local()

    def tensors(self) -> dict[str, LazyTensor]:
        tensors = {key: copied(key, entry, is_checked=True) for key, entry in self.layout.passed.items()}
        blanks = cache(partial(blank_tensors, self.format))
        for module, scheme in self.schemes.items():
            if module in self.layout.scope.kept:
                tensors[f"{module}.weight"] = decoded_tensor(self.layout.facts, f"{module}.weight")
                continue
            candidate = self.layout.scope.candidates[module]
            for leaf, blank in blanks(candidate.rows, candidate.columns, scheme).items():
                spec = spec_of(blank.dtype, blank.shape)
                tensors[f"{module}.{leaf}"] = LazyTensor(spec, partial(self._chunks, module, leaf))
        return expert_fusion.fused(self.layout, tensors)

    def _stored(self, module: str) -> tuple[Scheme, bool]:
        """The scheme that the config declares, and whether the zero points are in fact symmetric."""
        config = self.checkpoint.quantization or {}
        reader, weight = format_of(config), self.checkpoint.read_packed(module, _CPU, codes=False)
        assert reader
        scheme, columns = reader.scheme_of(module, config), weight.codes.shape[1]
        if weight.column_groups is not None:
            raise RayquantError(
                f"The groups of {module} are in activation order, which only the dense format can take."
            )
        if weight.rotation or scheme.int8_inputs:
            raise RayquantError(f"{module} rotates or rounds its activations, which {self.name} would not do.")
        is_centred = bool((weight.zeros == scheme.middle).all())
        fits = weight.scales.shape[1] * scheme.group_width(columns) == columns and (is_centred or not scheme.symmetric)
        if not fits or reader.bits_of(self.checkpoint.weights[f"{module}.weight"].values.shape, columns) != scheme.bits:
            raise RayquantError(f"The tensors of {module} do not fit the {scheme} that the config declares.")
        if not torch.equal(weight.scales.to(getattr(torch, self.scale_dtype)).double(), weight.scales.double()):
            raise RayquantError(
                f"The scales of {module} do not fit the {self.scale_dtype} that {self.name} stores them in here; "
                f"quantize the source with --format {self.name} instead."
            )
        return replace(scheme, scale_dtype=self.scale_dtype), is_centred

    def _with_symmetry(self, stored: dict[str, tuple[Scheme, bool]]) -> dict[str, Scheme]:
        """AWQ does not declare it, and only compressed-tensors can declare it for some linears and not for others."""
        is_symmetric = all(is_centred for _, is_centred in stored.values())
        keeps_own = self.name == "compressed-tensors" and not is_symmetric
        return {
            module: scheme if keeps_own else replace(scheme, symmetric=is_symmetric)
            for module, (scheme, _) in stored.items()
        }

    def _chunks(self, module: str, leaf: str) -> list[object]:
        """A linear's tensors follow each other in their file, so each writer keeps the last that it converted."""
        if getattr(self._latest, "module", None) != module:
            self._latest.tensors, self._latest.module = self._converted(module), module
        return [as_bytes(self._latest.tensors[leaf])]

    def _converted(self, module: str) -> dict[str, Tensor]:
        weight = self.checkpoint.read_packed(module, _CPU)
        scales = weight.scales.to(getattr(torch, self.scale_dtype))
        return self.format.encode(replace(weight, scales=scales), self.schemes[module])
