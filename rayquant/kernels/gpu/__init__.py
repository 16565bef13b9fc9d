"""Triton kernels, one a file. Only `FastPath` imports them, since Triton may be missing."""
