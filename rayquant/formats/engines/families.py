"""What the engines' own code for a family needs, beyond what a format and a scheme decide.

scripts/compatibility/check_engines.py holds these declarations to what that code does.
"""

import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rayquant.formats.declaration import Declaration
from rayquant.formats.engines.output import GPTQMODEL, SGLANG, TRANSFORMERS, VLLM, Limit, Output
from rayquant.kernels.quantizers.scheme import Scheme

SHARED_EXPERTS = re.compile(r"(?P<block>.+)\.shared_experts?\.\w+")
UNFUSING_NAME = "model.layers.99999.mlp.shared_experts.down_proj"
"""No model has this linear. Among the ignored ones, it stops SGLang from fusing shared experts with the routed ones."""


class FloatLinears(NamedTuple):
    """Linears that some engines read rightly only as floats. They stay float if the output is for one of those."""

    pattern: str
    """A regular expression for the end of their names."""
    engines: tuple[str, ...]
    reason: str
    grids: tuple[str, ...] = ()
    """The only ones that those engines cannot read them in, if not all."""

    def matches(self, module: str, grid: str | None) -> bool:
        return (grid in self.grids or not self.grids) and bool(re.search(rf"\.{self.pattern}$", module))

    def limit(self) -> Limit:
        def applies(output: Output) -> bool:
            grids = {name: scheme.grid for name, scheme in output.declared.linears.items()}
            return any(self.matches(name, grids.get(name)) for name in (*grids, *output.declared.fp8))

        remedy = f"put the rule {{match: 're:.*{self.pattern}', keep: float}} first"
        return Limit(self.engines, self.reason, applies, silent=True, remedy=remedy)


@dataclass(frozen=True)
class Family:
    floats: Sequence[FloatLinears] = ()
    limits: Sequence[Limit] = ()
    draft_layer: str = ""
    """What SGLang calls the layer for multi-token prediction. If a real layer has that name, the two are made alike."""
    always_fuses_shared: bool = False
    """Whether SGLang takes the shared expert for one more routed expert even where it is float and those are not."""
    may_fuse_shared: bool = False
    """Whether SGLang does so unless the config's `ignore` tells some shared expert from the routed ones."""
    has_fused_experts: bool = False
    """Whether vLLM reads its experts only in the layout of `formats.fused_experts`."""
    stacks_expert_adapters: bool = False
    """Whether vLLM expects one stacked LoRA for a layer's experts, unless it is told otherwise."""
    packs_embedding: bool = False
    """Whether vLLM is known to build its embedding with the config's scheme."""
    packs_mxfp4_experts: bool = False
    """Whether SGLang is known to find its MXFP4 experts under compressed-tensors' names."""
    cache_scale_formats: tuple[str, ...] = ()
    """Those in which SGLang is known to read its scales for the KV cache."""
    aliases: Callable[[str], list[str]] = lambda module: []
    """The other names that an engine looks for in the config, given a module's name on disk."""

    @property
    def all_limits(self) -> list[Limit]:
        return [*(floats.limit() for floats in self.floats), *self.limits]


def shared_and_routed_schemes(declared: Declaration, moe_blocks: Container[str]) -> set[tuple[object, object]]:
    """For each layer with a shared expert: its scheme and the routed experts', with None for floats."""
    schemes = dict.fromkeys(declared.floats) | dict.fromkeys(declared.fp8, "FP8") | dict(declared.linears)
    shared = ((match["block"], scheme) for name, scheme in schemes.items() if (match := SHARED_EXPERTS.fullmatch(name)))
    return {(scheme, declared.experts.get(f"{block}.experts")) for block, scheme in shared if block in moe_blocks}


def _shared_schemes(output: Output) -> set[tuple[object, object]]:
    return shared_and_routed_schemes(output.declared, output.moe_blocks)


def _has_packed_shared_expert(output: Output) -> bool:
    """Whether its codes are stored as `weight_packed` or as gptq's `qweight`."""
    schemes = (shared for shared, _ in _shared_schemes(output) if isinstance(shared, Scheme))
    return (output.is_compressed_tensors or output.is_gptq) and any(one.is_integer or one.bits == 4 for one in schemes)


def _has_zero_points(output: Output, ending: str) -> bool:
    return any(name.endswith(ending) and not scheme.symmetric for name, scheme in output.declared.linears.items())


def _float_head(*engines: str) -> Limit:
    return Limit(
        engines,
        "it builds this family's head only as floats",
        lambda o: o.declared.head,
        silent=True,
        remedy="leave out --head-bits",
    )


def _without_model_prefix(module: str) -> list[str]:
    return [module.removeprefix("model.")] if module.startswith("model.layers.") else []


def _deepseek_v4_aliases(module: str) -> list[str]:
    """Its releases have the names of DeepSeek's own code, and each engine changes some of those."""
    if not module.startswith("layers."):
        return []
    in_vllm = "model." + module.replace(".shared_experts.w2", ".shared_experts.down_proj")
    in_sglang = in_vllm
    for old, new in {".attn.": ".self_attn.", ".ffn.": ".mlp.", ".w1": ".gate_proj", ".w3": ".up_proj"}.items():
        in_sglang = in_sglang.replace(old, new)
    return [in_vllm, in_sglang, re.sub(r"(?<=self_attn\.)(wq_a|wkv)$", "wqkv_a", in_sglang)]


_FUSED_SHARED = "it runs the shared expert as one more routed expert, so the two must have one scheme"
_SHARED_REMEDY = "give both the same rule"
_SHARED_LIKE_ROUTED = Limit(
    (SGLANG,),
    _FUSED_SHARED,
    lambda o: o.format != "w4afp8" and any(shared != routed for shared, routed in _shared_schemes(o)),
    silent=True,
    remedy=_SHARED_REMEDY,
)
_SHARED_FLOAT_OR_LIKE_ROUTED = _SHARED_LIKE_ROUTED._replace(
    applies=lambda o: o.is_gptq and any(shared and routed and shared != routed for shared, routed in _shared_schemes(o))
)
_SYMMETRIC_LATENTS = Limit(
    (SGLANG,),
    "it cannot decode a kv_b_proj with zero points in compressed-tensors",
    lambda o: o.is_compressed_tensors and _has_zero_points(o, ".kv_b_proj"),
    remedy="keep kv_b_proj symmetric",
)
_INDEXER = FloatLinears(
    "indexer.(wk|weights_proj)", (VLLM, SGLANG), "it builds the indexer's wk and weights_proj only as floats"
)
_DELTA_GATES = FloatLinears(
    "linear_attn.in_proj_[ab]",
    (VLLM, SGLANG),
    "it cuts a packed in_proj_a or in_proj_b wrongly where a rank has few rows",
)
_FP4_LATENTS = FloatLinears(
    "self_attn.(q_a_proj|kv_a_proj_with_mqa|kv_b_proj)",
    (SGLANG,),
    "it cannot join or decode MLA's latent projections in FP4",
    grids=("nvfp4", "mxfp4"),
)
_DEEPSEEK = Family(
    floats=[_FP4_LATENTS],
    limits=[_SHARED_FLOAT_OR_LIKE_ROUTED, _SYMMETRIC_LATENTS],
    draft_layer="model.decoder",
    may_fuse_shared=True,
    packs_mxfp4_experts=True,
    cache_scale_formats=("modelopt",),
)

# By the text model's `model_type`.
FAMILIES = {
    "deepseek_v2": replace(_DEEPSEEK, packs_embedding=True),
    "deepseek_v3": replace(_DEEPSEEK, packs_embedding=True),
    "deepseek_v32": replace(_DEEPSEEK, floats=[_INDEXER, _FP4_LATENTS]),
    "glm_moe_dsa": replace(_DEEPSEEK, floats=[_INDEXER, _FP4_LATENTS]),
    "deepseek_v4": Family(
        floats=[
            FloatLinears(
                "(compressor.(wkv|wgate)|indexer.weights_proj)",
                (VLLM, SGLANG),
                "it builds the compressors and the indexer's weights_proj only as floats",
            ),
            FloatLinears("attn.(wq_a|wkv)", (SGLANG,), "it joins wq_a and wkv only as floats or FP8"),
        ],
        limits=[_float_head(VLLM, TRANSFORMERS)],
        aliases=_deepseek_v4_aliases,
    ),
    "gemma2": Family(limits=[_float_head(VLLM, SGLANG)]),
    "gpt2": Family(limits=[_float_head(SGLANG)], packs_embedding=True),
    "minimax_m2": Family(limits=[_float_head(SGLANG)], packs_embedding=True),
    "mixtral": Family(limits=[_float_head(SGLANG)], aliases=_without_model_prefix),
    "llama": Family(packs_embedding=True, cache_scale_formats=("compressed-tensors", "modelopt")),
    **dict.fromkeys(["gemma3_text", "granite", "qwen3", "qwen3_moe"], Family(packs_embedding=True)),
    "glm4_moe": Family(
        limits=[
            _SHARED_LIKE_ROUTED,
            Limit(
                (SGLANG,),
                "it builds a shared expert of its own only from floats, FP8 or AWQ",
                _has_packed_shared_expert,
                when="with expert parallelism or --disable-shared-experts-fusion",
            ),
        ],
        draft_layer="model.decoder",
        always_fuses_shared=True,
    ),
    "gpt_oss": Family(
        limits=[
            Limit(
                (VLLM,),
                "it reads gpt-oss's experts only as symmetric integers in compressed-tensors",
                lambda o: o.expert_schemes and not o.has_fused_experts,
                silent=True,
            ),
            Limit((SGLANG,), "it reads gpt-oss only as floats or in its own MXFP4", lambda o: True, silent=True),
            _float_head(VLLM),
        ],
        has_fused_experts=True,
        stacks_expert_adapters=True,
    ),
    "llama4_text": Family(
        floats=[
            FloatLinears(
                "self_attn.[qkv]_proj",
                (VLLM, SGLANG),
                "it does not reorder all that Llama 4's packed q and k consist of",
            )
        ],
        limits=[Limit((GPTQMODEL,), "it misreads rayquant's Llama 4", lambda o: True, silent=True)],
    ),
    "nemotron_h": Family(
        limits=[
            Limit(
                (VLLM,),
                "it cuts the zero points of a Mamba layer's in_proj wrongly over several GPUs",
                lambda o: o.is_compressed_tensors and _has_zero_points(o, ".mixer.in_proj"),
                silent=True,
                remedy="keep in_proj symmetric",
            )
        ]
    ),
    **dict.fromkeys(
        ["gemma4_text", "qwen3_omni_moe_text", "qwen3_vl_moe_text"],
        Family(stacks_expert_adapters=True),
    ),
    "qwen3_5_text": Family(floats=[_DELTA_GATES]),
    "qwen3_5_moe_text": Family(floats=[_DELTA_GATES], stacks_expert_adapters=True),
    "qwen3_next": Family(
        floats=[
            FloatLinears(
                "in_proj_(qkvz|ba)", (SGLANG,), "it cuts a packed in_proj_qkvz or in_proj_ba wrongly over several GPUs"
            )
        ],
        limits=[_SHARED_FLOAT_OR_LIKE_ROUTED, _float_head(VLLM)],
        draft_layer="model.layers.0",
        may_fuse_shared=True,
    ),
}


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type, Family())
