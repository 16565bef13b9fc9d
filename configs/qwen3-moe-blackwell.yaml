# Qwen3-235B-A22B and Qwen3-30B-A3B for B200s.
extends: qwen3-moe
scheme: NVFP4
