"""Quantize dense and mixture-of-experts language models on a Ray cluster."""

from rayquant.api import evaluate, export, generate, load, plan, project_rows, quantize, status
from rayquant.errors import RayquantError
from rayquant.version import __version__

__all__ = [
    "RayquantError",
    "__version__",
    "evaluate",
    "export",
    "generate",
    "load",
    "plan",
    "project_rows",
    "quantize",
    "status",
]
