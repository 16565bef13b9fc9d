"""A checkpoint's codes, scales and zero points in another format. Whatever would change a weight is refused."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import Checkpoint, spec_of
from rayquant.formats.engines.targets import check_targets
from rayquant.formats.registry import FORMATS, blank_tensors, format_of
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.pipeline.output import expert_fusion
from rayquant.pipeline.output.export_dense import decoded_tensor
from rayquant.pipeline.output.weight_files import LazyTensor, as_bytes, copied
from rayquant.pipeline.planning.model_info import ModelInfo, module_of
from rayquant.pipeline.planning.output_spec import OutputSpec
from rayquant.pipeline.planning.table_from_checkpoint import table_from_checkpoint
from rayquant.settings import Settings, parse
from rayquant.storage.range_reader import RangeReader

_CPU = torch.device("cpu")
_READERS = 8


class Repacking:
    """Making one reads every scale and zero point but no code, so that a refusal comes before anything is written."""

    def __init__(self, model_info: ModelInfo, name: str, engines: Sequence[str] = ()) -> None:
        self.checkpoint = model_info.checkpoint
        self.name = name
        self.format = FORMATS[name]
        self.scale_dtype = self.format.scale_dtype(model_info.dtype)
        modules = _packed_modules(self.checkpoint)
        with ThreadPoolExecutor(_READERS) as threads:
            stored = dict(zip(modules, threads.map(self._stored, modules), strict=True))
        self.schemes = self._with_symmetry(stored)
        settings = parse(Settings, {"format": name, "engine": engines})
        self.output_spec = OutputSpec(table_from_checkpoint(settings, model_info, self.schemes))
        check_targets(engines, self.output_spec.for_engines)
        self._latest = threading.local()

    def tensors(self, reader: RangeReader) -> dict[str, LazyTensor]:
        table = self.output_spec.modules
        passed = self.output_spec.tensors.passed
        tensors = {key: copied(key, entry, reader, is_checked=True) for key, entry in passed.items()}
        blanks = cache(partial(blank_tensors, self.format))
        for module, scheme in self.schemes.items():
            if module in table.kept:
                tensors[f"{module}.weight"] = decoded_tensor(table.model_info, f"{module}.weight")
                continue
            linear = table.candidates[module]
            for leaf, blank in blanks(linear.rows, linear.columns, scheme).items():
                spec = spec_of(blank.dtype, blank.shape)
                tensors[f"{module}.{leaf}"] = LazyTensor(spec, partial(self._chunks, module, leaf))
        return expert_fusion.fused(self.output_spec, tensors)

    def _stored(self, module: str) -> tuple[Scheme, bool]:
        """The scheme that the config declares, and whether the zero points are in fact symmetric."""
        config = self.checkpoint.quantization or {}
        codec = format_of(config)
        assert codec
        scheme = codec.scheme_of(module, config)
        weight = self.checkpoint.read_packed(module, _CPU, codes=False)
        columns = weight.codes.shape[1]
        if weight.column_groups is not None:
            raise RayquantError(
                f"The groups of {module} are in activation order, which only the dense format can take."
            )
        if weight.rotation or scheme.activations:
            raise RayquantError(f"{module} rotates or rounds its activations, which {self.name} would not do.")
        is_centred = bool((weight.zeros == scheme.middle).all())
        has_its_groups = weight.scales.shape[1] * scheme.group_width(columns) == columns
        stored_bits = codec.bits_of(self.checkpoint.weights[f"{module}.weight"].values.shape, columns)
        if not has_its_groups or stored_bits != scheme.bits or (scheme.symmetric and not is_centred):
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
            self._latest.tensors = self._converted(module)
            self._latest.module = module
        return [as_bytes(self._latest.tensors[leaf])]

    def _converted(self, module: str) -> dict[str, Tensor]:
        weight = self.checkpoint.read_packed(module, _CPU)
        scales = weight.scales.to(getattr(torch, self.scale_dtype))
        return self.format.encode(replace(weight, scales=scales), self.schemes[module])


def _packed_modules(checkpoint: Checkpoint) -> list[str]:
    for key, weight in checkpoint.weights.items():
        if weight.encoding not in ("plain", "integers"):
            raise RayquantError(f"{key} holds FP8 or FP4 values, which only the dense format can take unchanged.")
    config = checkpoint.quantization or {}
    groups = config.get("config_groups", {}).values()
    if config.get("kv_cache_scheme") or any(group.get("input_activations") for group in groups):
        raise RayquantError("The checkpoint also quantizes activations, which an export would no longer declare.")
    modules = [module_of(key) for key, weight in checkpoint.weights.items() if weight.encoding == "integers"]
    if not modules:
        raise RayquantError("The checkpoint holds no quantized linear, so there is nothing to convert.")
    return modules
