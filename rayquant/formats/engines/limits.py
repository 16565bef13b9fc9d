"""What is known to stop an engine from loading a checkpoint, or from cutting it over several GPUs."""

from collections.abc import Iterable
from dataclasses import replace

from rayquant.formats.engines.families import family_of
from rayquant.formats.engines.output import ENGINES, GPTQMODEL, SGLANG, TRANSFORMERS, VLLM, Limit, Output, Shape

TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)

# Whether an engine's file for the family hands the scheme to these two modules. Only common families were looked at.
_PACKED_EMBEDDING_IN_VLLM = (
    "llama",
    "qwen3",
    "qwen3_moe",
    "granite",
    "deepseek_v2",
    "deepseek_v3",
    "gemma3_text",
    "gpt2",
)
_FLOAT_HEAD = {VLLM: ("gemma2", "gpt_oss", "qwen3_next"), SGLANG: ("gemma2", "gpt2", "mixtral")}


def _fills_tiles(output: Output, shape: Shape) -> bool:
    """SGLang pads only the rows of compressed-tensors linears, to a multiple of 64."""
    rows, columns = shape.on_rank(output.ranks)
    if shape.is_expert:
        return rows % 128 == columns % 64 == 0
    if output.is_gptq:
        return rows % 64 == columns % 128 == 0
    return columns % 64 == 0 and 0 in (columns % 128, (rows + -rows % 64) % 128)


MARLIN_TILES = Limit(
    (SGLANG,),
    "in compressed-tensors and gptq, each rank's slice of a linear or expert must fill Marlin's tiles of 64 x 128",
    # For AWQ it falls back on slower kernels.
    lambda o: (o.is_gptq or o.is_compressed_tensors) and not all(_fills_tiles(o, shape) for shape in o.shapes),
)
LIMITS = (
    Limit((GPTQMODEL,), "it does not read compressed-tensors", lambda o: o.is_compressed_tensors),
    Limit((VLLM, SGLANG), "it does not read paroquant or qqq", lambda o: o.format in ("paroquant", "qqq")),
    Limit(
        (TRANSFORMERS,),
        "it replaces the linears of paroquant and qqq with random ones",
        lambda o: o.format in ("paroquant", "qqq"),
        silent=True,
    ),
    Limit((GPTQMODEL,), "it wants an adapter for a quantized head too", lambda o: o.has_adapter and o.declared.head),
    Limit((VLLM, SGLANG), "of AWQ's layouts it reads only gemm", lambda o: "awq" in o.format and o.format != "awq"),
    Limit(
        (VLLM, SGLANG),
        "the gptq format loads only with symmetric 4 or 8 bits",
        lambda o: o.is_gptq and o.uses(lambda s: not s.symmetric or s.bits < 4),
    ),
    Limit((SGLANG,), "it has no kernel for 4 bits with int8 activations", lambda o: o.has_int8_inputs),
    Limit(
        (SGLANG,),
        "it takes an adapter for quantized experts only in compressed-tensors",
        lambda o: o.has_adapter and o.expert_schemes and not o.is_compressed_tensors,
    ),
    Limit(
        (SGLANG,),
        "it reads a gptq kv_b_proj as AWQ, so in that format a rule must keep it float",
        lambda o: o.is_gptq and any(name.endswith(".kv_b_proj") for name in o.declared.linears),
    ),
    Limit((SGLANG,), "it has no kernel for 2 or 3 bits", lambda o: o.uses(lambda s: s.bits < 4)),
    Limit(
        (VLLM, SGLANG),
        "the kernels take groups of 32, 64 or 128, or whole rows",
        lambda o: o.uses(lambda s: s.group_size not in (-1, 32, 64, 128)),
    ),
    Limit(
        (VLLM, SGLANG),
        "asymmetric 8 bits have a kernel only for dense models in vLLM on Hopper",
        lambda o: o.uses(lambda s: s.bits == 8 and not s.symmetric),
    ),
    Limit(
        (SGLANG,),
        "it applies no per-module rule to gptq experts",
        lambda o: o.is_gptq and (o.float_experts or o.expert_schemes - {o.declared.scheme}),
    ),
    Limit(
        (SGLANG,),
        "its integer experts must have a gate, and Nemotron-H's have none",
        lambda o: len(o.expert_names) < 3 and any(scheme.is_integer for scheme in o.expert_schemes),
        silent=True,
    ),
    Limit((TRANSFORMERS,), "it does not know the model type kimi_k2", lambda o: o.model_type == "kimi_k2"),
    Limit(
        (SGLANG, GPTQMODEL),
        "it does not read quantized experts that have biases",
        lambda o: o.expert_schemes and o.expert_biases,
    ),
    Limit(
        (SGLANG,),
        "it has no kernel there for linears that keep their FP8 blocks",
        lambda o: o.declared.fp8,
        when="on a GPU older than compute capability 8.9, such as an A100,",
    ),
    Limit(
        (TRANSFORMERS,),
        "it replaces quantized experts with random ones, except in compressed-tensors",
        lambda o: o.expert_schemes and not o.is_compressed_tensors,
        silent=True,
    ),
    Limit(
        (TRANSFORMERS,),
        "it replaces quantized experts with random ones in families that it reads only stacked, such as GraniteMoE",
        lambda o: o.expert_schemes and not o.experts_load_singly,
        silent=True,
    ),
    Limit(
        (TRANSFORMERS,),
        "it applies one scheme to the experts of all layers",
        lambda o: len(o.expert_schemes) > 1,
        silent=True,
    ),
    Limit((TRANSFORMERS,), "it does not load float experts", lambda o: o.is_compressed_tensors and o.float_experts),
    Limit(
        (TRANSFORMERS,),
        "it does not load asymmetric experts",
        lambda o: any(not scheme.symmetric for scheme in o.expert_schemes),
    ),
    Limit(
        (GPTQMODEL,),
        "it does not find experts that are named w1, w2 and w3, as Mixtral's are",
        lambda o: o.expert_schemes and o.expert_names[-1] != "down_proj",
        silent=True,
    ),
    Limit(
        (GPTQMODEL,),
        "it is not known to find the experts of families that transformers reads only stacked, such as GraniteMoE",
        lambda o: o.expert_schemes and not o.experts_load_singly,
        silent=True,
    ),
    Limit(
        (TRANSFORMERS,),
        "it fails on GPT-2's quantized Conv1D weights, or replaces them with random ones",
        lambda o: o.conv1d,
        silent=True,
    ),
    Limit(
        (VLLM, SGLANG, TRANSFORMERS),
        "it takes a layer's experts as one module, and some may be left float",
        lambda o: o.expert_schemes and o.single_float_experts,
    ),
    Limit(
        (TRANSFORMERS,),
        "it ignores the gptq format's per-module rules",
        lambda o: o.is_gptq and (o.float_linears or len(o.declared.schemes) > 1),
        silent=True,
    ),
    Limit(
        (TRANSFORMERS,),
        "it replaces a quantized head with a random one, except in compressed-tensors",
        lambda o: o.declared.head and not o.is_compressed_tensors,
        silent=True,
    ),
    Limit(
        (TRANSFORMERS,),
        "it cannot merge or split float tensors in a compressed-tensors checkpoint, as some families need",
        lambda o: o.is_compressed_tensors and o.converts_floats,
    ),
    Limit(
        (TRANSFORMERS,),
        "its initialisation of some families fails on packed linears",
        lambda o: o.is_compressed_tensors and o.initialises_from_weights,
    ),
    Limit((SGLANG, TRANSFORMERS), "it does not read a quantized embedding", lambda o: o.declared.embedding),
    Limit(
        (VLLM,),
        f"it is known to read a quantized embedding only for {', '.join(_PACKED_EMBEDDING_IN_VLLM)}",
        lambda o: o.declared.embedding and o.family not in _PACKED_EMBEDDING_IN_VLLM,
    ),
    Limit(
        (VLLM,),
        f"it does not read a quantized head for {', '.join(_FLOAT_HEAD[VLLM])}",
        lambda o: o.declared.head and o.family in _FLOAT_HEAD[VLLM],
    ),
    Limit(
        (SGLANG,),
        f"it does not read a quantized head for {', '.join(_FLOAT_HEAD[SGLANG])}",
        lambda o: o.declared.head and o.family in _FLOAT_HEAD[SGLANG],
    ),
    # Last, so that it is the verdict only where other widths would be enough.
    MARLIN_TILES,
)


def obstacles(output: Output) -> dict[str, list[Limit]]:
    """For each engine, all that is known to stop it, however it is run."""
    limits = [limit for limit in _applying(output) if not limit.when]
    return {engine: [limit for limit in limits if engine in limit.engines] for engine in ENGINES}


def conditions(output: Output, engine: str) -> list[Limit]:
    """What is known to stop the engine only in some circumstance."""
    return [limit for limit in _applying(output) if limit.when and engine in limit.engines]


def _applying(output: Output) -> list[Limit]:
    return [limit for limit in (*family_of(output.family).all_limits, *LIMITS) if limit.applies(output)]


def first_obstacles(output: Output) -> dict[str, Limit | None]:
    """For each engine, the first reason why it will not load the output. None promises nothing."""
    return {engine: next(iter(limits), None) for engine, limits in obstacles(output).items()}


def only_misses_tiles(output: Output) -> bool:
    """Whether other widths would be enough for SGLang's kernels to take the output."""
    return _kernel_limits(output) == [MARLIN_TILES]


def suits_sglangs_kernels(output: Output) -> bool:
    return not _kernel_limits(output)


def _kernel_limits(output: Output) -> list[Limit]:
    return [limit for limit in LIMITS if SGLANG in limit.engines and not limit.when and limit.applies(output)]


def tensor_parallel_sizes(output: Output, split: Iterable[tuple[int, int]], heads: int | None) -> list[int]:
    """Those that suit whichever of vLLM and SGLang load the output.

    `split` holds each width that is cut over the ranks, and the group or block that must not be cut.
    """
    split = list(split)
    needs_tiles = not obstacles(output)[SGLANG]
    return [
        size
        for size in TENSOR_PARALLEL_SIZES
        if (heads or size) % size == 0
        and all(width % (size * max(1, unit)) == 0 for width, unit in split)
        and not (needs_tiles and MARLIN_TILES.applies(replace(output, ranks=size)))
    ]
