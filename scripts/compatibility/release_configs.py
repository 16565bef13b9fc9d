"""The config.json of a tiny model of each family, with the keys and switches that its releases have.

Every width that is cut over ranks holds whole groups on two of them. Heads are as wide as the engines' kernels need.
"""

VOCABULARY = 256
_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_DENSE = _COMMON | {"head_dim": 64, "rope_theta": 1e4}
_DEEPSEEK_MOE = {
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "num_nextn_predict_layers": 1,
}
_YARN = {
    "type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 1024,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_theta": 1e4,
}
_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_DEEPSEEK = _COMMON | _DEEPSEEK_MOE | _LATENT_ATTENTION | _ROUTING
# With exactly this many, SGLang runs the shared expert as one more routed one.
_FUSING = {"n_routed_experts": 256, "moe_intermediate_size": 128}
_INDEXER = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
_KIMI = _DEEPSEEK | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "kimi_k2",
    "num_nextn_predict_layers": 0,
    "rope_scaling": _YARN,
}
_QWEN_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
_GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "shared_expert_intermediate_size": 256,
}
_LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_TOWER = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}


def _named(model_type: str, architecture: str) -> dict:
    return {"model_type": model_type, "architectures": [architecture]}


CONFIGS = {
    "Llama": _named("llama", "LlamaForCausalLM") | _DENSE,
    "Qwen3": _named("qwen3", "Qwen3ForCausalLM") | _DENSE | {"tie_word_embeddings": True},
    "Gemma 3": _named("gemma3_text", "Gemma3ForCausalLM")
    | _DENSE
    | {
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_act": None,
        "query_pre_attn_scalar": 64,
        "sliding_window": 512,
        "layer_types": ["sliding_attention", "full_attention"],
        "tie_word_embeddings": True,
    },
    "Mixtral": _named("mixtral", "MixtralForCausalLM") | _DENSE | _LOCAL_EXPERTS,
    "Granite MoE": _named("granitemoe", "GraniteMoeForCausalLM")
    | _COMMON
    | _LOCAL_EXPERTS
    | {"rope_theta": 1e4, "attention_multiplier": 0.125, "residual_multiplier": 0.5, "tie_word_embeddings": True},
    "Qwen3-MoE": _named("qwen3_moe", "Qwen3MoeForCausalLM") | _DENSE | _QWEN_MOE,
    "Qwen3-Next": _named("qwen3_next", "Qwen3NextForCausalLM") | _DENSE | _QWEN_MOE | _GATED_DELTA,
    "Qwen3.5-MoE": _named("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")
    | {
        "tie_word_embeddings": False,
        "text_config": _DENSE
        | _QWEN_MOE
        | _GATED_DELTA
        | {
            "model_type": "qwen3_5_moe_text",
            "mtp_num_hidden_layers": 1,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.25,
                "mrope_section": [3, 3, 2],
                "mrope_interleaved": True,
            },
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 128,
            "intermediate_size": 128,
            "num_heads": 2,
            "out_hidden_size": 256,
            "deepstack_visual_indexes": [],
        },
    },
    "DeepSeek-V3": _named("deepseek_v3", "DeepseekV3ForCausalLM") | _DEEPSEEK | _FUSING | {"rope_scaling": _YARN},
    "DeepSeek-V3.2": _named("deepseek_v32", "DeepseekV32ForCausalLM") | _DEEPSEEK | _INDEXER | {"rope_scaling": _YARN},
    "DeepSeek-V4": _named("deepseek_v4", "DeepseekV4ForCausalLM")
    | _COMMON
    | _INDEXER
    | {
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "o_groups": 2,
        "moe_intermediate_size": 256,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "num_hash_layers": 1,
        "num_nextn_predict_layers": 0,
        "compress_ratios": [0, 4, 128],
        "compress_rope_theta": 160000,
        "index_topk": 512,
        "sliding_window": 128,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "swiglu_limit": 10.0,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "rope_theta": 1e4,
        "rope_scaling": {key: value for key, value in _YARN.items() if "mscale" not in key},
    },
    "Kimi K2": _KIMI,
    "Kimi K2.5": _named("kimi_k25", "KimiK25ForConditionalGeneration")
    | {
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "text_config": _KIMI,
        "projection_hidden_size": 128,
        "vision_config": _TOWER
        | {f"vt_{key}": value for key, value in _TOWER.items()}
        | {"mm_hidden_size": 128, "text_hidden_size": 256},
    },
    "GLM-4.5": _named("glm4_moe", "Glm4MoeForCausalLM")
    | _DENSE
    | _DEEPSEEK_MOE
    | {"attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.5},
    "GLM-5": _named("glm_moe_dsa", "GlmMoeDsaForCausalLM")
    | _DEEPSEEK
    | _INDEXER
    | {
        "indexer_rope_interleave": True,
        "rope_interleave": True,
        "rope_parameters": {"rope_theta": 1e4, "rope_type": "default"},
    },
    "MiniMax-M2": _named("minimax_m2", "MiniMaxM2ForCausalLM")
    | _DENSE
    | _LOCAL_EXPERTS
    | {
        "rotary_dim": 32,
        "partial_rotary_factor": 0.5,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
    },
    "gpt-oss": _named("gpt_oss", "GptOssForCausalLM")
    | _DENSE
    | _LOCAL_EXPERTS
    | {
        "attention_bias": True,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 1024,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
    },
    "Llama 4": _named("llama4", "Llama4ForConditionalGeneration")
    | {
        "dtype": "bfloat16",
        "text_config": _DENSE
        | {
            "model_type": "llama4_text",
            "num_local_experts": 8,
            "num_experts_per_tok": 1,
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 256,
            "attention_chunk_size": 1024,
        },
        "vision_config": _TOWER
        | {
            "intermediate_size": 512,
            "vision_output_dim": 256,
            "projector_input_dim": 256,
            "projector_output_dim": 256,
            "image_size": 56,
        },
    },
    "Nemotron-H": _named("nemotron_h", "NemotronHForCausalLM")
    | _DENSE
    | _DEEPSEEK_MOE
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*-",
        "num_nextn_predict_layers": 0,
        "moe_shared_expert_intermediate_size": 256,
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "chunk_size": 128,
        "mlp_hidden_act": "relu2",
    },
}


def text_config(family: str) -> dict:
    return CONFIGS[family].get("text_config", CONFIGS[family])


def widened(config: dict) -> dict:
    """So that each of two ranks holds whole FP8 blocks of its heads, and what W4AFP8 needs of an expert."""
    if "text_config" in config:
        return config | {"text_config": widened(config["text_config"])}
    widths = {"head_dim": 128, "moe_intermediate_size": 512}
    return config | {key: width for key, width in widths.items() if key in config}


def has_experts(family: str) -> bool:
    return "num_experts_per_tok" in text_config(family)


def has_shared_experts(family: str) -> bool:
    return family == "Llama 4" or any("shared_expert" in key for key in text_config(family))


def has_draft(family: str) -> bool:
    """Whether its releases hold a layer for multi-token prediction."""
    return family in ("Qwen3-Next", "Qwen3.5-MoE") or bool(text_config(family).get("num_nextn_predict_layers"))
