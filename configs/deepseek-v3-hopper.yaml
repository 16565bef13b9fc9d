# DeepSeek-V3 and R1 for H100s and H200s: W4AFP8 for the routed experts, and FP8 blocks for all other linears.
extends: deepseek-v3
scheme: W4AFP8
preset: null
