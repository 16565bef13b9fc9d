"""What the driver and the actors say to each other. Tensors travel only as references."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from rayquant.events import LinearRecord
from rayquant.formats.tensor_files import Entry, Part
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
class Assignment:
    """The job, as every actor is told it once."""

    plan: Plan
    source: Folder
    config: dict[str, Any]
    entries: dict[str, Entry]
    work: Folder


@dataclass(frozen=True)
class Weights:
    """One layer of the source, or with `parts`, of the model being made: the source overlaid with those files."""

    layer: int
    parts: tuple[Part, ...] | None = None


@dataclass(frozen=True)
class Lane:
    """The activations of a run of shards, between two layers."""

    shards: range
    activations: Stored[Any]


@dataclass(frozen=True)
class Solved:
    part: Part
    records: tuple[LinearRecord, ...] = ()


def layer_folder(layer: int) -> str:
    """Where a layer's parts and manifest go in the work directory."""
    return f"layer-{layer:04d}"
