"""Writing experts in the layout of `formats.fused_experts`, for the families that need it."""

from collections.abc import Iterator, Mapping

import numpy as np

from rayquant.formats.containers.safetensors import Spec
from rayquant.formats.fused_experts import LEAVES, PROJECTIONS
from rayquant.pipeline.output import weight_files
from rayquant.pipeline.planning.model_info import module_of
from rayquant.pipeline.planning.output_spec import OutputSpec


def modules_by_file(spec: OutputSpec, file_bytes: int) -> dict[str, list[str]]:
    """The modules of each file. Those that are fused stay together."""
    experts = _fused_experts(spec)
    members: dict[str, list[str]] = {}
    for module in spec.tensors.module_bytes:
        parent = module_of(module)
        members.setdefault(parent if parent in experts else module, []).append(module)
    sizes = {unit: sum(spec.tensors.module_bytes[module] for module in modules) for unit, modules in members.items()}
    files = weight_files.modules_by_file(sizes, file_bytes)
    return {name: [module for unit in units for module in members[unit]] for name, units in files.items()}


def fused(spec: OutputSpec, tensors: Mapping[str, weight_files.LazyTensor]) -> dict[str, weight_files.LazyTensor]:
    """`tensors` hold all of an expert's or none."""
    result = dict(tensors)
    for expert in sorted(_fused_experts(spec)):
        for name, projections in PROJECTIONS.items():
            for leaf in LEAVES:
                keys = [f"{expert}.{projection}.{leaf}" for projection in projections]
                if keys[0] in result:
                    result[f"{expert}.{name}_{leaf}"] = _interleaved([result.pop(key) for key in keys])
    return result


def _fused_experts(spec: OutputSpec) -> set[str]:
    if not (spec.settings.rounding and spec.for_engines.has_fused_experts):
        return set()
    return {module_of(module) for module in spec.modules.quantized if spec.modules.candidates[module].experts}


def _interleaved(parts: list[weight_files.LazyTensor]) -> weight_files.LazyTensor:
    rows, *others = parts[0].spec.shape

    def chunks() -> Iterator[bytes]:
        stored = [np.frombuffer(b"".join(part.chunks()), np.uint8).reshape(rows, -1) for part in parts]
        yield np.stack(stored, axis=1).tobytes()

    origins = [part.origin for part in parts if part.origin]
    origin = " and ".join(origins) if len(origins) == len(parts) else None
    return weight_files.LazyTensor(Spec(parts[0].spec.dtype, (len(parts) * rows, *others)), chunks, origin)
