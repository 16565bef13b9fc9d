"""Matching a checkpoint's tensors to a model's, and loading them."""
