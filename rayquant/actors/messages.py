"""What the driver and the actors say to each other. Tensors travel only as references."""

import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from rayquant.blueprint import Plan
from rayquant.errors import RayquantError
from rayquant.events import LinearRecord
from rayquant.formats.containers.safetensors import Entry, Padding, Part
from rayquant.models.structure import ModelNames
from rayquant.storage import Folder

Value = TypeVar("Value")


class _Reception(threading.local):
    """How this thread opens stored tensors. The sender names the function that does, so that takes no arguments."""

    device: Any = "cpu"
    maps = False
    bytes = 0


reception = _Reception()


class _Traffic:
    """Counts the bytes of tensors that came to this actor from other nodes."""

    def __init__(self) -> None:
        self.node = ""
        self._fetched: set[Hashable] = set()
        self._count = 0

    def note(self, stored: "Stored[Any]", size: int) -> None:
        if stored.node != self.node and stored.key not in self._fetched:
            self._fetched.add(stored.key)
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

    @property
    def key(self) -> Hashable:
        """Names the value without keeping it alive."""
        name: str = self.reference.hex()
        return name

    def get(self) -> Value:
        """A copy on the actor's device."""
        return self._open(maps=False)

    def view(self) -> Value:
        """On the host, in the store's own memory, which must not be written to."""
        return self._open(maps=True)

    def _open(self, maps: bool) -> Value:
        import ray

        reception.maps = maps
        reception.bytes = 0
        value: Value = ray.get(self.reference)
        traffic.note(self, reception.bytes)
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


class RoutedCounts(NamedTuple):
    """For each expert, a lane's tokens that the model sends to it, and those that it is lent for calibration."""

    own: list[int]
    lent: list[int]


class Quota(NamedTuple):
    """An expert has `total` tokens, of which `kept` are used, and `before` are in earlier lanes."""

    before: int
    total: int
    kept: int


class Selection(NamedTuple):
    """Which of a lane's tokens a group of experts is calibrated on."""

    experts: range
    own: Sequence[Quota]
    lent: Sequence[Quota]


class LaneRows(NamedTuple):
    """A lane's inputs to the experts, with each token once."""

    routing: Stored[Any]
    matrices: Stored[Any]


GroupRows = Sequence[tuple[LaneRows, Selection] | Stored[Any]]
"""For each lane, where a group's rows are to be gathered from, or those rows."""


@dataclass(frozen=True)
class GroupInputs:
    """What the task of one group of experts works from."""

    ids: range
    tokens: list[int]
    """Routed to each of them."""
    rows: GroupRows
    unrouted: Sequence[Stored[Any]]
    """From each lane, tokens that every group gets."""
    held_out: GroupRows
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
