# Kimi K2 for H100s and H200s: W4AFP8 for the routed experts, and FP8 blocks for all other linears.
extends: kimi-k2
scheme: W4AFP8
preset: null
