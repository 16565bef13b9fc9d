"""Tiny random models and data."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_configs import tiny_config
from tokenizers import Tokenizer, models, pre_tokenizers, processors

VOCABULARY = 256
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
FAMILIES = {
    "llama": {"num_hidden_layers": 4, "intermediate_size": 192, "tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "gemma3_text": {"head_dim": 32, "sliding_window": 8},
    "phi3": {},
    "olmo2": {},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 2, "residual_multiplier": 0.5},
    # A dense layer, then experts with a gated shared expert.
    "qwen2_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 96,
        "mlp_only_layers": [0],
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 64,
        "first_k_dense_replace": 1,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
    },
    # Stacked, transposed and interleaved experts, with biases and a clamp.
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32, "sliding_window": 8},
}


def config_of(family, **overrides):
    if family in FAMILIES:
        return transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | overrides)
    return tiny_config(family, **overrides)


def factory_for(config):
    wrapper = transformers.AutoModelForImageTextToText
    is_wrapper = config.get_text_config() is not config and type(config) in wrapper._model_mapping
    return wrapper if is_wrapper else transformers.AutoModelForCausalLM


def make_model(family, dtype=torch.float32, **overrides):
    """With a few outliers in every norm, as trained models have, so that channel scales matter."""
    torch.manual_seed(0)
    config = config_of(family, **overrides)
    model = factory_for(config).from_config(config, dtype=dtype).eval().requires_grad_(False)
    for name, tensor in model.named_parameters():
        if name.endswith("bias"):
            tensor.normal_(std=0.02)
        elif tensor.ndim == 1 and re.search(r"\.\d+\..*(norm|ln_)", name, re.IGNORECASE):
            tensor.add_(0.1 * torch.randn_like(tensor))
            tensor[3::50] += 8
    return model


def save_model(family, folder, dtype=torch.bfloat16, **overrides):
    make_model(family, dtype, **overrides).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    """Words are w3 to w255, and a BOS is added."""
    words = ["<unk>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def edit_tensors(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def random_rows(seed=0):
    """Of mixed lengths, and enough for five shards."""
    generator = torch.Generator().manual_seed(seed)
    lengths = [128] * 64 + [3, 64, 64, 17, 100]
    return [torch.randint(3, VOCABULARY, [length], generator=generator).tolist() for length in lengths]


def save_rows(path, rows):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path


def probe_ids():
    return torch.randint(3, VOCABULARY, (4, 48), generator=torch.Generator().manual_seed(7))
