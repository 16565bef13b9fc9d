"""One module for each packed format: how a quantized linear becomes named tensors, and what the config says."""
