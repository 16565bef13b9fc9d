# GLM-4.5 and GLM-4.6.
# rayquant plan zai-org/GLM-4.5 --config glm-4-moe
method: refined
bits: 4
# Each of 8 ranks holds 192 of an expert's 1,536 channels. GLM-4.5-Air's 176 fit no group that the engines take.
group_size: 64
tensor_parallel: 8

# UltraChat 200k (Ding et al., 2023), through the model's chat template.
calibration: hf://datasets/HuggingFaceH4/ultrachat_200k:train_sft
pack: true
seq_len: 4096
# With 8 of 160 experts for each token, this makes 327,680 tokens.
tokens_per_expert: 16384
max_expert_tokens: 32768
