"""Making a loader fail, with the remedy, where it would otherwise load a checkpoint wrongly.

Each reads a key of the config that no other loader does, and shows the value if it cannot use it.
"""

import copy
from typing import Any

from rayquant.formats.engines.limit_checks import obstacles
from rayquant.formats.engines.output import GPTQMODEL, SGLANG, TRANSFORMERS, VLLM, Output

_REMEDY = "Use rayquant.load, or decode it with `rayquant export CHECKPOINT NEW --format dense`."


def is_made_to_fail(engine: str, output: Output) -> bool:
    """Whether the engine has such a key in the output's format. vLLM has none."""
    return output.is_compressed_tensors if engine == SGLANG else engine != VLLM


def with_refusals(config: dict[str, Any], output: Output | None) -> dict[str, Any]:
    """`config` is the content of config.json, and `output` is None if the weights are floats."""
    if output is None:
        return config
    config = copy.deepcopy(config)
    if message := _refusal(TRANSFORMERS, output):
        # AutoModelForCausalLM keeps only the text model's part of a multimodal config.
        for part in filter(None, (config, config.get("text_config"))):
            part["transformers_weights"] = message
    if message := _refusal(SGLANG, output):
        config["quantization_config"]["linear_fp8_config"] = {"activation_scheme": message}
    # GPTQModel refuses other formats than its own by itself.
    is_gptqmodels = not (output.is_compressed_tensors or output.is_export_only)
    if is_gptqmodels and (message := _refusal(GPTQMODEL, output)):
        config["quantization_config"]["pack_dtype"] = message
    return config


def _refusal(engine: str, output: Output) -> str | None:
    limit = next((limit for limit in obstacles(output)[engine] if limit.silent), None)
    if limit is None or not is_made_to_fail(engine, output):
        return None
    return f"{engine} cannot load this checkpoint: {limit.reason}. {_REMEDY}"
