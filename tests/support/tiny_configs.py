"""A tiny config for any family: its own defaults, with whichever of these sizes it has."""

import transformers

SIZES = {
    "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size ngram_vocab_size_base": 256,
    "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width ple_embed_dim": 64,
    "attention_hidden_size input_embedding_size output_embedding_size": 64,
    "intermediate_size intermediate_size_mlp dense_intermediate_size mlp_only_intermediate_size": 96,
    "ffn_dim decoder_ffn_dim ffn_hidden_size dff dim_ff d_inner first_dense_intermediate_size": 96,
    "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size": 48,
    "moe_shared_expert_intermediate_size shared_experts_intermediate_size": 48,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks": 4,
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads swa_num_attention_heads": 4,
    "linear_num_heads linear_num_value_heads index_n_heads indexer_n_heads index_num_heads": 4,
    "num_key_value_heads swa_num_key_value_heads linear_num_key_heads": 2,
    "head_dim d_head dim_head kv_channels swa_head_dim v_head_dim qk_nope_head_dim index_head_dim indexer_head_dim": 16,
    "linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim": 16,
    "mamba_d_state ssm_state_size state_size mamba_dt_rank time_step_rank chunk_size mamba_chunk_size": 16,
    "hidden_size_per_layer_input laurel_rank hc_lowrank router_hidden_size": 16,
    "q_lora_rank kv_lora_rank o_lora_rank": 32,
    "qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok num_experts_per_token top_k_experts moe_k moe_topk n_group n_groups o_groups": 2,
    "topk_group first_k_dense_replace num_dense_layers bos_token_id": 1,
    "eos_token_id pad_token_id": 2,
    # Shorter than the rows, so that windows and indexers have work to do.
    "sliding_window sliding_window_size window_size attention_chunk_size attention_window_size index_topk": 8,
    "indexer_budget": 8,
}
ONLY_IF_SET = {"sliding_window", "q_lora_rank", "n_group", "topk_group", "num_dense_layers"}
TOWER_SIZES = {
    "depth num_hidden_layers": 1,
    "hidden_size embed_dim intermediate_size": 32,
    "out_hidden_size vision_output_dim projector_input_dim projector_output_dim": 64,
    "num_attention_heads num_key_value_heads num_heads": 2,
    "head_dim": 16,
}
HALF_LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2}
SHARING = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
OVERRIDES = {
    "bailing_hybrid": {"n_group": 2, "num_experts_per_tok": 2, "topk_group": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96},
    },
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 255}},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": SHARING,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": 2,
        "ple_layer_ids": [2],
        "split_ngram_parts": 2,
    },
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128},
    "zamba": {"num_hidden_layers": 9, "attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
    "deepseek_v4": {
        "head_dim": 32,
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
            "sliding_attention",
        ],
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    },
    "gemma4_text": SHARING | {"global_head_dim": 32},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "kimi_linear": HALF_LINEAR,
    "llama4_text": {"interleave_moe_layer_step": 2, "num_experts_per_tok": 1},
    "nemotron_h": {"moe_latent_size": 32},
}


def tiny_config(family, **overrides):
    return _shrunk(transformers.AutoConfig.for_model(family), overrides)


def _shrunk(default, overrides):
    text = default.get_text_config()
    if text is default:
        settings = _sizes_of(default, SIZES)
        if "kv_lora_rank" in settings:
            # Latent attention has keys for every head, and derives its head width.
            settings = {name: size for name, size in settings.items() if name != "head_dim"}
            settings["num_key_value_heads"] = 4
        settings |= {name: _tower(part) for name, part in _parts_of(default).items() if hasattr(part, "hidden_size")}
        return type(default)(**settings | OVERRIDES.get(default.model_type, {}) | overrides)
    parts = _parts_of(default)
    small = {name: _shrunk(part, overrides) if part is text else _tower(part) for name, part in parts.items()}
    return type(default)(**small | OVERRIDES.get(default.model_type, {}))


def _parts_of(config):
    return {name: part for name in config.sub_configs if (part := getattr(config, name))}


def _tower(default):
    return type(default)(**_sizes_of(default, TOWER_SIZES))


def _sizes_of(config, table):
    sizes = {name: size for names, size in table.items() for name in names.split()}
    own = {name: value for name, value in vars(config).items() if name in sizes}
    return {name: sizes[name] for name, value in own.items() if value or name not in ONLY_IF_SET}
