# Kimi K2 for B200s: NVFP4, beside attention as the source has it.
extends: kimi-k2
scheme: NVFP4
