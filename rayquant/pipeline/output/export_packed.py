"""A checkpoint's codes, scales and zero points in another format."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import spec_of
from rayquant.formats.codecs import modelopt, modelopt_config
from rayquant.formats.engines.targets import check_targets
from rayquant.formats.json_files import encode_json
from rayquant.formats.registry import ENCODERS
from rayquant.kernels.quantizers.registry import quantizer_of
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.pipeline.output import expert_fusion
from rayquant.pipeline.output.export_dense import decoded_tensor
from rayquant.pipeline.output.stored_schemes import stored_schemes
from rayquant.pipeline.output.weight_files import LazyTensor, as_bytes, copied
from rayquant.pipeline.planning.model_info import ModelInfo
from rayquant.pipeline.planning.output_spec import OutputSpec
from rayquant.pipeline.planning.table_from_checkpoint import table_from_checkpoint
from rayquant.settings import Settings, parse
from rayquant.storage.range_reader import RangeReader

_CPU = torch.device("cpu")


class Repacking:
    """Whatever is refused is refused as this is made, before anything is written."""

    def __init__(self, model_info: ModelInfo, name: str, engines: Sequence[str] = ()) -> None:
        self.checkpoint = model_info.checkpoint
        self.encoder = ENCODERS[name]
        self.scale_dtype = getattr(torch, self.encoder.scale_dtype(model_info.dtype))
        self.schemes = stored_schemes(model_info, name)
        has_kv_scales = (self.checkpoint.quantization or {}).get("kv_cache_scheme")
        settings = parse(Settings, {"engine": engines, "kv_cache": "fp8" if has_kv_scales else None})
        # No job writes some of these formats, so the settings would not take their names.
        settings = settings.model_copy(update={"format": name})
        self.output_spec = OutputSpec(table_from_checkpoint(settings, model_info, self.schemes))
        self.quantization_config = self.output_spec.quantization_config
        check_targets(engines, self.output_spec.for_engines)
        self._kv_scales = self._renamed_kv_scales()
        self._latest = threading.local()

    def tensors(self, reader: RangeReader) -> dict[str, LazyTensor]:
        table = self.output_spec.modules
        passed = self.output_spec.tensors.passed
        tensors = {key: copied(key, entry, reader, is_checked=True) for key, entry in passed.items()}
        blanks = cache(self._blanks)
        for module, scheme in self.schemes.items():
            if module in table.kept:
                tensors[f"{module}.weight"] = decoded_tensor(table.model_info, f"{module}.weight")
                continue
            linear = table.candidates[module]
            for leaf, blank in blanks(linear.rows, linear.columns, scheme).items():
                spec = spec_of(blank.dtype, blank.shape)
                tensors[f"{module}.{leaf}"] = LazyTensor(spec, partial(self._chunks, module, leaf))
            if scheme.has_input_scale:
                tensors[f"{module}.{modelopt.INPUT_SCALE}"] = _scalar(partial(self._input_scale, module))
        return expert_fusion.fused(self.output_spec, tensors | self._kv_scales)

    def config_files(self) -> dict[str, bytes]:
        """Beside config.json."""
        if self.encoder is not modelopt or not self.quantization_config:
            return {}
        return {modelopt_config.CONFIG_FILE: encode_json(modelopt.config_file_content(self.quantization_config))}

    def _renamed_kv_scales(self) -> dict[str, LazyTensor]:
        """Of the formats that `export` writes, only ModelOpt's gets this far with any."""
        tensors = {}
        for attention in self.output_spec.modules.cached_attentions.values():
            for leaf, renamed in modelopt.KV_SCALES.items():
                key = f"{attention.on_disk}.{leaf}"
                if key not in self.checkpoint.weights or self.checkpoint.shape(key) not in ((), (1,)):
                    raise RayquantError(f"The checkpoint declares scales for its KV cache, and {key} is not one value.")
                read = partial(self.checkpoint.read, key, _CPU, torch.float32)
                tensors[f"{attention.on_disk}.{renamed}"] = _scalar(read)
        return tensors

    def _blanks(self, rows: int, columns: int, scheme: Scheme) -> dict[str, Tensor]:
        return self.encoder.encode(quantizer_of(scheme).blank(rows, columns), scheme)

    def _input_scale(self, module: str) -> Tensor:
        return modelopt.as_multiplier(self.checkpoint.input_global_scale(f"{module}.weight", _CPU))

    def _chunks(self, module: str, leaf: str) -> list[object]:
        """A linear's tensors follow each other in their file, so each writer keeps the last that it converted."""
        if getattr(self._latest, "module", None) != module:
            self._latest.tensors = self._converted(module)
            self._latest.module = module
        return [as_bytes(self._latest.tensors[leaf])]

    def _converted(self, module: str) -> dict[str, Tensor]:
        scheme = self.schemes[module]
        weight = self.checkpoint.read_packed(module, _CPU)
        if scheme.is_integer:
            weight = replace(weight, scales=weight.scales.to(self.scale_dtype))
        return self.encoder.encode(weight, scheme)


def _scalar(value: Callable[[], Tensor]) -> LazyTensor:
    return LazyTensor(spec_of(torch.float32, ()), lambda: [as_bytes(value().reshape(1))])
