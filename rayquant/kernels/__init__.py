"""Tensor maths, on any device."""
