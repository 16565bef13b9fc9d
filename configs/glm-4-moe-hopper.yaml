# GLM-4.5 and GLM-4.6 for H100s and H200s.
extends: glm-4-moe
# On 8 ranks, an expert's slices fit neither W4AFP8's kernel nor FP8 blocks.
scheme: FP8_DYNAMIC
