"""Refusing what the engines, or a model's routers, cannot do with the settings."""

from rayquant.errors import RayquantError
from rayquant.formats.engines import GPTQMODEL, first_obstacles
from rayquant.formats.engines.targets import check_targets
from rayquant.pipeline.planning.output_spec import OutputSpec


def check_output(spec: OutputSpec) -> None:
    if spec.settings.rounding:
        check_targets(spec.settings.engine, spec.for_engines)
        _check_starved_experts(spec)
    _check_top_k(spec)


def _check_starved_experts(spec: OutputSpec) -> None:
    output = spec.for_engines
    if spec.settings.starved_experts != "float" or not output.expert_schemes:
        return
    refusal = "Only GPTQModel loads float experts beside quantized ones"
    if not output.is_gptq:
        raise RayquantError(f"{refusal}, and only as gptq.")
    if limit := first_obstacles(output)[GPTQMODEL]:
        raise RayquantError(f"{refusal}, and not for this model: {limit.reason}.")


def _check_top_k(spec: OutputSpec) -> None:
    top_k = spec.settings.calibration_top_k
    if not isinstance(top_k, int):
        return
    for index, experts in enumerate(layer.experts for layer in spec.model_info.layers):
        if experts and top_k < experts.top_k:
            raise RayquantError(f"calibration_top_k is {top_k}, less than the model's own {experts.top_k}.")
        if experts and experts.top_k < top_k < experts.count and not experts.top_k_attributes:
            raise RayquantError(
                f"The router of layer {index} cannot be made to choose {top_k} experts; set calibration_top_k to all."
            )
