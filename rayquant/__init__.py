"""Quantize dense and mixture-of-experts language models on a Ray cluster."""

from rayquant.api import evaluate, export, generate, load, plan, project_rows, quantize, status
from rayquant.errors import RayquantError
from rayquant.events import (
    Evaluation,
    Event,
    Exported,
    Forecast,
    LayerCheck,
    LayerDone,
    LinearRecord,
    Listener,
    Notice,
    Report,
    Scores,
    Share,
    Stage,
    Started,
    Status,
    Summary,
    TaskDone,
)
from rayquant.version import __version__

__all__ = [
    "Evaluation",
    "Event",
    "Exported",
    "Forecast",
    "LayerCheck",
    "LayerDone",
    "LinearRecord",
    "Listener",
    "Notice",
    "RayquantError",
    "Report",
    "Scores",
    "Share",
    "Stage",
    "Started",
    "Status",
    "Summary",
    "TaskDone",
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
