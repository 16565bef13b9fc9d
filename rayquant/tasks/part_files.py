"""A layer is stored as parts, each of which one task writes."""

from dataclasses import dataclass

from rayquant.events import LinearRecord
from rayquant.formats.containers.safetensors import Part


@dataclass(frozen=True)
class WrittenPart:
    part: Part
    records: tuple[LinearRecord, ...] = ()


def layer_folder(layer: int | None) -> str:
    """Where a layer's parts and manifest go in the work directory. None stands for what is outside the layers."""
    return "extras" if layer is None else f"layer-{layer:04d}"
