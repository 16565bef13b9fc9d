"""The scheme that each quantized linear of a checkpoint keeps in an export. What would change a weight is refused."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import Checkpoint
from rayquant.formats.registry import ENCODERS, EXPORT_FORMATS, format_of
from rayquant.kernels.quantizers.scheme import FIXED_SCHEMES, Scheme
from rayquant.pipeline.planning.model_info import ModelInfo, module_of

_CPU = torch.device("cpu")
_READERS = 8
# By the values' dtype, the shape of a block, and the activations.
_SCALED_FLOATS = {
    ("U8", (1, 16), "nvfp4"): "NVFP4",
    ("U8", (1, 16), None): "NVFP4A16",
    ("F8_E4M3", (128, 128), "fp8-group"): "FP8_BLOCK",
}


def stored_schemes(model_info: ModelInfo, format_name: str) -> dict[str, Scheme]:
    """By module. It reads scales and zero points, but no code."""
    checkpoint = model_info.checkpoint
    modules = [module_of(key) for key, weight in checkpoint.weights.items() if weight.encoding != "plain"]
    if not modules:
        raise RayquantError("The checkpoint holds no quantized linear, so there is nothing to convert.")
    if format_name in EXPORT_FORMATS:
        return {module: _named_scheme(checkpoint, module, format_name) for module in modules}
    _check_weight_only_integers(checkpoint)
    scale_dtype = ENCODERS[format_name].scale_dtype(model_info.dtype)
    with ThreadPoolExecutor(_READERS) as threads:
        found = threads.map(partial(_integer_scheme, checkpoint, format_name, scale_dtype), modules)
        return _with_symmetry(dict(zip(modules, found, strict=True)), format_name)


def _named_scheme(checkpoint: Checkpoint, module: str, format_name: str) -> Scheme:
    key = f"{module}.weight"
    weight = checkpoint.weights.get(key)
    config = checkpoint.quantization or {}
    codec = format_of(config)
    if weight and codec and weight.encoding == "integers":
        scheme = codec.scheme_of(module, config)
        as_w4afp8 = replace(scheme, grid=FIXED_SCHEMES["W4AFP8"].grid)
        return as_w4afp8 if as_w4afp8.name and "weight_g_idx" not in weight.pieces else scheme
    name = weight and _SCALED_FLOATS.get((weight.values.dtype, weight.block, checkpoint.activations(key)))
    if not name:
        raise RayquantError(f"{module} is stored in a way that the {format_name} format does not have.")
    return FIXED_SCHEMES[name]


def _check_weight_only_integers(checkpoint: Checkpoint) -> None:
    for key, weight in checkpoint.weights.items():
        if weight.encoding not in ("plain", "integers"):
            raise RayquantError(f"{key} holds FP8 or FP4 values, which no integer format can take; dense does.")
    config = checkpoint.quantization or {}
    groups = config.get("config_groups", {}).values()
    if config.get("kv_cache_scheme") or any(group.get("input_activations") for group in groups):
        raise RayquantError("The checkpoint also quantizes activations, which an export would no longer declare.")


def _integer_scheme(checkpoint: Checkpoint, format_name: str, scale_dtype: str, module: str) -> tuple[Scheme, bool]:
    """The scheme that the config declares, and whether the zero points are in fact symmetric."""
    config = checkpoint.quantization or {}
    codec = format_of(config)
    assert codec
    scheme = codec.scheme_of(module, config)
    weight = checkpoint.read_packed(module, _CPU, codes=False)
    columns = weight.codes.shape[1]
    if weight.column_groups is not None:
        raise RayquantError(f"The groups of {module} are in activation order, which only the dense format can take.")
    if weight.rotation or scheme.activations:
        raise RayquantError(f"{module} rotates or rounds its activations, which {format_name} would not do.")
    is_centred = bool((weight.zeros == scheme.middle).all())
    has_its_groups = weight.scales.shape[1] * scheme.group_width(columns) == columns
    stored_bits = codec.bits_of(checkpoint.weights[f"{module}.weight"].values.shape, columns)
    if not has_its_groups or stored_bits != scheme.bits or (scheme.symmetric and not is_centred):
        raise RayquantError(f"The tensors of {module} do not fit the {scheme} that the config declares.")
    if not torch.equal(weight.scales.to(getattr(torch, scale_dtype)).double(), weight.scales.double()):
        raise RayquantError(
            f"The scales of {module} do not fit the {scale_dtype} that {format_name} stores them in here; "
            f"quantize the source with --format {format_name} instead."
        )
    return replace(scheme, scale_dtype=scale_dtype), is_centred


def _with_symmetry(stored: dict[str, tuple[Scheme, bool]], format_name: str) -> dict[str, Scheme]:
    """AWQ does not declare it, and only compressed-tensors can declare it for some linears and not for others."""
    is_symmetric = all(is_centred for _, is_centred in stored.values())
    keeps_own = format_name == "compressed-tensors" and not is_symmetric
    return {
        module: scheme if keeps_own else replace(scheme, symmetric=is_symmetric)
        for module, (scheme, _) in stored.items()
    }
