# GLM-4.5 and GLM-4.6 for B200s.
extends: glm-4-moe
scheme: NVFP4
