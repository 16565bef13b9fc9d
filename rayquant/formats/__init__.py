"""Checkpoints on disk: safetensors files, and one module for each packed format."""
