"""What loaders and routers cannot do for this model, beyond what the format and the scheme decide."""

from rayquant.errors import RayquantError
from rayquant.formats import engines
from rayquant.formats.engines import GPTQMODEL
from rayquant.formats.engines.targets import check_targets
from rayquant.pipeline.planning.output_spec import Layout


def check_expert_coverage(layout: Layout) -> None:
    if layout.settings.rounding:
        check_targets(layout.settings.engine, layout.for_engines)
    settings, output = layout.settings, layout.for_engines
    if settings.starved_experts == "float" and settings.rounding and output.expert_schemes:
        limit = engines.verdicts(output)[GPTQMODEL]
        if not output.is_gptq or limit:
            reason = f"not for this model: {limit.reason}" if output.is_gptq and limit else "only as gptq"
            raise RayquantError(f"Only GPTQModel loads float experts beside quantized ones, and {reason}.")
    if not isinstance(top_k := settings.calibration_top_k, int):
        return
    for index, experts in enumerate(layer.experts for layer in layout.facts.layers):
        if experts and top_k < experts.top_k:
            raise RayquantError(f"calibration_top_k is {top_k}, less than the model's own {experts.top_k}.")
        if experts and experts.top_k < top_k < experts.count and not experts.top_k_attributes:
            raise RayquantError(
                f"The router of layer {index} cannot be made to choose {top_k} experts; set calibration_top_k to all."
            )
