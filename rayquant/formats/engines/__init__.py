"""What vLLM, SGLang, transformers and GPTQModel need of a checkpoint, and what is known to load in them."""

from rayquant.formats.engines.limit_checks import first_obstacles, obstacles, tensor_parallel_sizes
from rayquant.formats.engines.limits import LIMITS
from rayquant.formats.engines.output import ENGINES, GPTQMODEL, SGLANG, TRANSFORMERS, VLLM, Limit, Output, Shape
from rayquant.formats.engines.results import engine_verdicts

__all__ = [
    "ENGINES",
    "GPTQMODEL",
    "LIMITS",
    "SGLANG",
    "TRANSFORMERS",
    "VLLM",
    "Limit",
    "Output",
    "Shape",
    "engine_verdicts",
    "first_obstacles",
    "obstacles",
    "tensor_parallel_sizes",
]
