# Qwen3-235B-A22B and Qwen3-30B-A3B.
# rayquant plan Qwen/Qwen3-235B-A22B --config qwen3-moe
method: refined
bits: 4
# No group_size, so the largest that fits a rank's slice of an expert is taken: 64 for 235B.
# 30B's experts would be widened by a third for SGLang on 8 ranks, so give it --tensor-parallel 4 or less.
tensor_parallel: 8

# UltraChat 200k (Ding et al., 2023), through the model's chat template.
calibration: hf://datasets/HuggingFaceH4/ultrachat_200k:train_sft
pack: true
seq_len: 4096
# With 8 of 128 experts for each token, this makes 262,144 tokens.
tokens_per_expert: 16384
max_expert_tokens: 32768
