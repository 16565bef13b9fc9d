"""What loaders and routers cannot do for this model, beyond what the format and the scheme decide."""

from rayquant.errors import RayquantError
from rayquant.formats import engines
from rayquant.formats.engines import GPTQMODEL, SGLANG, TRANSFORMERS, VLLM, Limit
from rayquant.pipeline.layout import Layout


def verdicts(layout: Layout) -> dict[str, Limit | None]:
    """For each engine, why it will not load the output, or None."""
    output, settings, layers = layout.for_engines, layout.settings, layout.facts.names.layers
    limits = [
        Limit(
            (TRANSFORMERS,),
            "it replaces quantized Conv1D weights in this format with random ones",
            lambda o: o.format != "gptq" and any(names.input_major for names in layers),
            silent=True,
        ),
        Limit(
            (VLLM, SGLANG, TRANSFORMERS),
            "it takes a layer's experts as one module, and some may be left float",
            lambda o: o.expert_schemes and settings.starved_experts == "float",
        ),
    ]
    own = {engine: limit for limit in reversed(limits) if limit.applies(output) for engine in limit.engines}
    return {engine: limit or own.get(engine) for engine, limit in engines.verdicts(output).items()}


def check_expert_coverage(layout: Layout) -> None:
    settings, output = layout.settings, layout.for_engines
    if settings.starved_experts == "float" and settings.rounding and output.expert_schemes:
        limit = verdicts(layout)[GPTQMODEL]
        if settings.format != "gptq" or limit:
            reason = f"not for this model: {limit.reason}" if settings.format == "gptq" and limit else "only as gptq"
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
