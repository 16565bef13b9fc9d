"""Which tensors are on a stand-in device. All are plain CPU tensors, and an `Allocation` on the storage says so."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage


@dataclass
class DeviceMemory:
    device: torch.device
    total_bytes: int
    allocated_bytes: int = 0
    peak_bytes: int = 0

    def allocate(self, tensor: Tensor, stream: object) -> None:
        """Unless it is a view of what is on a device already."""
        storage: Any = storage_of(tensor)
        if storage.device.type != "cpu" or hasattr(storage, "allocation"):
            return
        if self.allocated_bytes + storage.nbytes() > self.total_bytes:
            raise torch.OutOfMemoryError(f"{self.device} is out of memory, with {self.allocated_bytes:,} bytes taken.")
        storage.allocation = Allocation(self, storage.nbytes(), stream)


class Allocation:
    def __init__(self, memory: DeviceMemory, size: int, stream: object) -> None:
        self.memory = memory
        self.stream = stream
        """The side stream that it was made on and has not been handed over from, or None."""
        self._size = size
        memory.allocated_bytes += size
        memory.peak_bytes = max(memory.peak_bytes, memory.allocated_bytes)

    def __del__(self) -> None:
        self.memory.allocated_bytes -= self._size


def storage_of(tensor: Tensor) -> UntypedStorage:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def allocation_of(tensor: Tensor) -> Allocation | None:
    return getattr(storage_of(tensor), "allocation", None)


def memory_of(tensor: Tensor) -> DeviceMemory | None:
    """None on the host."""
    allocation = allocation_of(tensor)
    return allocation.memory if allocation else None


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for member in value for tensor in tensors_in(member)] if isinstance(value, tuple | list) else []
