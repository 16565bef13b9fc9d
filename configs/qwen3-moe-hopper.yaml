# Qwen3-235B-A22B and Qwen3-30B-A3B for H100s and H200s.
extends: qwen3-moe
# On 8 ranks, an expert's slices fit neither W4AFP8's kernel nor FP8 blocks.
scheme: FP8_DYNAMIC
