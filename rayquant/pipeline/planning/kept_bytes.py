"""Which linears the source already stores on the grid that they are asked for."""

from collections.abc import Mapping

from rayquant.formats.declaration import fused_name
from rayquant.formats.encodings import Weight
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.pipeline.planning.model_info import Candidate, ModelInfo

# By the values' dtype and the shape of a block.
_GRIDS = {("U8", (1, 16)): "nvfp4", ("U8", (1, 32)): "mxfp4", ("F8_E4M3", (128, 128)): "fp8-block"}


def keeping_their_bytes(
    model_info: ModelInfo, linears: Mapping[str, Candidate], schemes: Mapping[str, Scheme]
) -> set[str]:
    """Solving these again could only add error. What the engines run as one module is kept whole or not at all."""
    units: dict[str, list[str]] = {}
    for module in schemes:
        units.setdefault(linears[module].experts or fused_name(module), []).append(module)

    def is_stored_so(module: str) -> bool:
        return all(_grid_of(weight) == schemes[module].grid for weight in _weights(model_info, module, linears[module]))

    return {module for unit in units.values() if all(map(is_stored_so, unit)) for module in unit}


def _weights(model_info: ModelInfo, module: str, linear: Candidate) -> list[Weight]:
    """Its own, or the stacks that hold it."""
    weights = model_info.checkpoint.weights
    names = model_info.names.layers[linear.layer].experts if linear.experts and linear.layer is not None else None
    if names and names.stacks:
        return [weights[key] for name, key in names.stacks.items() if not name.endswith("bias")]
    return [weights[f"{module}.weight"]]


def _grid_of(weight: Weight) -> str | None:
    is_read_by_linear = weight.encoding == "mxfp4-stack" or (weight.encoding == "floats" and len(weight.shape) == 2)
    return _GRIDS.get((weight.values.dtype, weight.block)) if is_read_by_linear and not weight.padding else None
