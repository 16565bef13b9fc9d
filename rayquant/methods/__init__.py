"""Quantization methods: statistics and weights in, codes out."""
