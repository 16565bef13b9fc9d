"""What the driver and the actors say to each other. Tensors travel only as references."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from rayquant.events import LinearRecord
from rayquant.formats.tensor_files import Entry, Part
from rayquant.models.structure import ModelNames
from rayquant.plan import Plan
from rayquant.storage import Folder

Value = TypeVar("Value")


@dataclass(frozen=True)
class Stored(Generic[Value]):
    """A value in the object store. It moves when a task asks for it, not when the task starts."""

    reference: Any

    def get(self) -> Value:
        import ray

        value: Value = ray.get(self.reference)
        return value


class Outcome(NamedTuple, Generic[Value]):
    """A task's small receipt for the driver, and its payloads, which the driver gets as `Stored`."""

    receipt: Value
    payloads: tuple[Any, ...] = ()


@dataclass(frozen=True)
class StoredModel:
    folder: Folder
    entries: dict[str, Entry]
    quantization: dict[str, Any] | None
    names: ModelNames


@dataclass(frozen=True)
class Assignment:
    """The job, as every actor is told it once."""

    plan: Plan
    config: dict[str, Any]
    source: StoredModel
    ours: StoredModel
    """What parts are laid over: the source again, or the checkpoint to evaluate."""
    work: Folder


@dataclass(frozen=True)
class Weights:
    """One layer of the source, or with `parts`, of our model overlaid with those files."""

    layer: int
    parts: tuple[Part, ...] | None = None


@dataclass(frozen=True)
class Lane:
    """The activations of a run of shards, between two layers."""

    shards: range
    activations: Stored[Any]


@dataclass(frozen=True)
class GroupInputs:
    """What the task of one group of experts works from."""

    ids: range
    tokens: list[int]
    """Routed to each of them."""
    rows: Sequence[Stored[Any]]
    """From each lane."""
    held_out: Stored[Any] | None
    scales: Stored[Any] | None
    """On the input that all experts share."""
    pooled: Sequence[Stored[Any]]
    """That input's statistics, from each lane."""


@dataclass(frozen=True)
class Solved:
    part: Part
    records: tuple[LinearRecord, ...] = ()


class LayerSums(NamedTuple):
    tokens: int
    error: float
    slots: int
    agreeing: int


class ScoreSums(NamedTuple):
    predictions: int
    kl: float
    loss: float
    source_loss: float
    agreeing: float


def layer_folder(layer: int) -> str:
    """Where a layer's parts and manifest go in the work directory."""
    return f"layer-{layer:04d}"
