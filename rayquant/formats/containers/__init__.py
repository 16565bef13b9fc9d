"""The files that hold named tensors."""
