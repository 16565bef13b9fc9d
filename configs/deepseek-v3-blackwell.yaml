# DeepSeek-V3 and R1 for B200s: NVFP4, beside attention as the source has it.
extends: deepseek-v3
scheme: NVFP4
