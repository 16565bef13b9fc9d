"""Quantize dense and mixture-of-experts language models on a Ray cluster."""

from rayquant.api import quantize
from rayquant.errors import RayquantError

__version__ = "0.1.0"
__all__ = ["RayquantError", "__version__", "quantize"]
