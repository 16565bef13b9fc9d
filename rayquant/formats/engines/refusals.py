"""Making a loader fail, with the remedy, where it would otherwise load a checkpoint wrongly.

Each of the two reads a key of the config that no other loader does, and shows the value if it cannot use it.
"""

import copy
from typing import Any

from rayquant.formats.engines.limits import obstacles
from rayquant.formats.engines.output import GPTQMODEL, TRANSFORMERS, Output

_REMEDY = "Use rayquant.load, or decode it with `rayquant export CHECKPOINT NEW --format dense`."


def with_refusals(config: dict[str, Any], output: Output | None) -> dict[str, Any]:
    """`config` is the content of config.json, and `output` is None if the weights are floats."""
    if output is None:
        return config
    config = copy.deepcopy(config)
    if message := _refusal(TRANSFORMERS, output):
        # AutoModelForCausalLM keeps only the text model's part of a multimodal config.
        for part in filter(None, (config, config.get("text_config"))):
            part["transformers_weights"] = message
    if message := _refusal(GPTQMODEL, output):
        config["quantization_config"]["pack_dtype"] = message
    return config


def _refusal(engine: str, output: Output) -> str | None:
    if engine == GPTQMODEL and output.is_compressed_tensors:
        return None  # It refuses that format by itself.
    limit = next((limit for limit in obstacles(output)[engine] if limit.silent), None)
    return limit and f"{engine} cannot load this checkpoint: {limit.reason}. {_REMEDY}"
