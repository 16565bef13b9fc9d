"""What the driver and the actors say to each other. Tensors travel only as references."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from rayquant.blueprint import Plan
from rayquant.errors import RayquantError
from rayquant.events import LinearRecord
from rayquant.formats.tensor_files import Entry, Padding, Part
from rayquant.models.structure import ModelNames
from rayquant.storage import Folder

Value = TypeVar("Value")


class _Traffic:
    """Counts the bytes of tensors that came to this actor from other nodes."""

    def __init__(self) -> None:
        self.node, self.opened = "", threading.local()
        self._fetched: set[str] = set()
        self._count = 0

    def note(self, stored: "Stored[Any]", size: int) -> None:
        if stored.node != self.node and (name := stored.reference.hex()) not in self._fetched:
            self._fetched.add(name)
            self._count += size

    def take_count(self) -> int:
        count, self._count = self._count, 0
        return count


traffic = _Traffic()


@dataclass(frozen=True)
class Stored(Generic[Value]):
    """A value in the object store. It moves when a task asks for it, not when the task starts."""

    reference: Any
    actor: int
    node: str
    """Where it was made."""

    def get(self) -> Value:
        import ray

        traffic.opened.bytes = 0
        value: Value = ray.get(self.reference)
        traffic.note(self, traffic.opened.bytes)
        return value


@dataclass(frozen=True)
class Striped(Generic[Value]):
    """Statistics that are stored as stripes of rows."""

    stripes: Sequence[Stored[Any]]

    def get(self) -> Value:
        stripes = [stripe.get() for stripe in self.stripes]
        whole: Value = stripes[0].of_stripes(stripes)
        return whole


class Outcome(NamedTuple, Generic[Value]):
    """A task's small receipt for the driver, and its payloads. Those may be made one at a time, as they are stored."""

    receipt: Value
    payloads: Iterable[Any] = ()


class Usage(NamedTuple):
    seconds: float
    read_bytes: int
    received_bytes: int
    peak_memory_bytes: int
    notices: tuple[str, ...] = ()


class Result(NamedTuple, Generic[Value]):
    """An `Outcome` as the driver gets it."""

    receipt: Value
    payloads: tuple[Stored[Any], ...]
    usage: Usage
    actor: int


class DamagedSave(RayquantError):
    """Saved activations are not what their manifest says."""


@dataclass(frozen=True)
class StoredModel:
    folder: Folder
    entries: dict[str, Entry]
    quantization: dict[str, Any] | None
    names: ModelNames
    paddings: Mapping[str, Padding] = field(default_factory=dict)


@dataclass(frozen=True)
class Assignment:
    """The job, as every actor is told it once."""

    plan: Plan
    config: dict[str, Any]
    source: StoredModel
    candidate: StoredModel | None
    """The checkpoint to evaluate. Without one, our model is the source overlaid with parts."""
    work: Folder
    witness: str
    """A file in `work`. A node that sees it shares the driver's storage."""
    name: str
    """The same for jobs that read the same bytes."""
    trusted: bool = False
    """Whether code that comes with the source may run."""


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
    unrouted: Sequence[Stored[Any]]
    """From each lane, tokens that every group gets."""
    held_out: Stored[Any] | None
    scales: Stored[Any] | None
    """On the input that all experts share."""
    pooled: Striped[Any] | None
    """That input's statistics."""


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


def layer_folder(layer: int | None) -> str:
    """Where a layer's parts and manifest go in the work directory. None stands for what is outside the layers."""
    return "extras" if layer is None else f"layer-{layer:04d}"
