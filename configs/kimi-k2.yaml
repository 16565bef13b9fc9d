# Kimi K2, from its FP8 or INT4 release.
# rayquant plan moonshotai/Kimi-K2-Instruct --config kimi-k2
method: refined
bits: 4
# Each of 8 ranks holds 256 of an expert's 2,048 channels.
group_size: 128
tensor_parallel: 8
# Attention is 1% of the weights, and keeps the source's bytes.
preset: keep-attention

# UltraChat 200k (Ding et al., 2023), through the model's chat template.
calibration: hf://datasets/HuggingFaceH4/ultrachat_200k:train_sft
pack: true
seq_len: 4096
# With 8 of 384 experts for each token, this makes 786,432 tokens.
tokens_per_expert: 16384
max_expert_tokens: 32768
