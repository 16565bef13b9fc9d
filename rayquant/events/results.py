"""What a command returns when it ends."""

from dataclasses import dataclass, field
from typing import Literal

from rayquant.events.evaluation import Scores
from rayquant.events.progress import LayerCheck

LEFT_FLOAT = "left float"
"""How the `fallback` of a starved expert that is not quantized begins."""


@dataclass(frozen=True)
class LinearRecord:
    """One row of the report."""

    layer: int
    module: str
    expert: int | None
    error: float
    """‖X ΔWᵀ‖ / ‖X Wᵀ‖ on the calibration inputs X, or ‖ΔW‖ / ‖W‖ where there are none."""
    tokens: int
    kept_tokens: int
    fallback: str
    seconds: float = 0.0
    peak_memory_bytes: int = 0
    actor: int = 0
    solved_tokens: int | None = None
    """Of the kept ones, those in an expert's importance sample. None in a report of the first release."""

    @property
    def fallback_kind(self) -> str:
        return self.fallback.partition(":")[0]


@dataclass(frozen=True)
class Report:
    records: tuple[LinearRecord, ...]
    checks: tuple[LayerCheck, ...]
    scores: Scores | None
    """Of the held-out rows."""
    stage_seconds: dict[str, float] = field(default_factory=dict)
    """The time of the actors' tasks, summed over the actors and over the job's runs."""


@dataclass(frozen=True)
class Summary:
    out: str
    finished: bool
    layers: int
    committed_layers: int
    rows: int
    tokens: int
    report: Report
    check_origin: str
    weight_bytes: int
    """With the adapter, if there is one. 0 until the job is finished."""
    seconds: float
    """Of this run alone."""
    estimated_seconds: float | None = None
    """After a pilot: for all the layers of the job, on this cluster."""
    cautions: tuple[str, ...] = ()
    """What to know before the output is used, each in a sentence."""


@dataclass(frozen=True)
class Exported:
    out: str
    format: str
    weight_bytes: int
    cautions: tuple[str, ...]
    """The engines that will not load the result, and the files that were left out."""


@dataclass(frozen=True)
class Served:
    """How far an engine's log-probabilities were from the checkpoint's own, in nats."""

    engine: str
    tokens: int
    mean_difference: float
    largest_difference: float


@dataclass(frozen=True)
class Verified:
    """An output whose files have the hashes that it records."""

    out: str
    files: int
    """0 for an output of an earlier rayquant, which has no hashes."""
    total_bytes: int
    cautions: tuple[str, ...]
    served: Served | None = None
    """If an engine was asked for."""


@dataclass(frozen=True)
class Status:
    state: Literal["running", "stopped", "failed", "finished"]
    method: str
    layers: int
    committed_layers: int
    seconds_left: float | None = None
    check: LayerCheck | None = None
    """Of the last committed layer."""
    scores: Scores | None = None
    message: str = ""
    """Where the job runs, why it failed, or how its output has been damaged since."""
