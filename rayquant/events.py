"""What a job tells its caller while it runs, and when it ends."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Notice:
    """Something that the user should know, in a sentence."""

    message: str


@dataclass(frozen=True)
class Started:
    layers: int
    first_layer: int
    """The layers before this one were committed by an earlier run."""


@dataclass(frozen=True)
class Stage:
    name: str
    layer: int | None = None
    kind: str = field(default="", compare=False)
    """What its time is added up under, if `name` also says which module or experts it is for."""


@dataclass(frozen=True)
class LayerCheck:
    """How far the quantized model has drifted from the source, behind a layer."""

    layer: int
    error: float
    """The mean over tokens of ‖h - h_source‖ / ‖h_source‖, each counted as at most 2."""
    routing: float | None
    """The share of the source's choices of experts that the quantized model also makes."""


@dataclass(frozen=True)
class LayerDone:
    layer: int
    fallbacks: int
    check: LayerCheck | None
    seconds_left: float | None = None
    """An estimate for the layers that remain."""


@dataclass(frozen=True)
class TaskDone:
    stage: Stage
    role: str
    """That of the actor's pool, "dense" or "experts", or "storage" for a task that ran beside the device's work."""
    actor: int
    node: str
    started: float
    """As `time.time` gave it on the driver."""
    seconds: float
    read_bytes: int
    """From storage."""
    received_bytes: int
    """Of tensors, from other nodes."""
    peak_memory_bytes: int


Event = Notice | Started | Stage | LayerDone | TaskDone
Listener = Callable[[Event], None]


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

    @property
    def fallback_kind(self) -> str:
        return self.fallback.partition(":")[0]


@dataclass(frozen=True)
class Scores:
    kl: float
    """From the source's distribution to the quantized model's, in nats for each token."""
    ppl: float
    source_ppl: float
    top1: float
    predictions: int
    kl_error: float | None = None
    """The standard error of `kl` over the rows. None where they are too few to tell."""
    rows: int = 0


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    rows: int
    layers: tuple[LayerCheck, ...]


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


@dataclass(frozen=True)
class Share:
    """Modules whose names differ only in their numbers, and that are treated alike."""

    name: str
    treatment: str
    modules: int
    weights: int
    output_bytes: int


@dataclass(frozen=True)
class Verdict:
    """What is known of an engine and an output."""

    status: Literal["served", "loaded", "will not load", "not checked"]
    detail: str
    """What was run, or why it will not load."""


@dataclass(frozen=True)
class Forecast:
    """What `quantize` would do with the same arguments."""

    headline: str
    layers: int
    rows: int
    tokens: int
    shares: tuple[Share, ...]
    output_bytes: int
    bits_per_weight: float
    bits_per_quantized_weight: float
    workers: int
    actor_memory_bytes: int
    object_store_bytes: int
    spill_bytes: int
    work_directory_bytes: int
    shortfalls: tuple[str, ...]
    """Why the job cannot run. Empty if the cluster suffices."""
    engines: dict[str, str | None]
    """For each, a known reason why it will not load the result. None is no promise: see `verdicts`."""
    tensor_parallel_sizes: tuple[int, ...]
    cautions: tuple[str, ...]
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    copied_files: tuple[str, ...] = ()
    """The source's tokenizer, templates, code and licence."""
    copied_bytes: int = 0
    """Their size. `output_bytes` is that of the weights alone."""
