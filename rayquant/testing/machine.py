"""The state of a stand-in machine: its devices, each thread's stream, and what has been asked of them so far."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from rayquant.testing.memory import DeviceMemory, memory_of, tensors_in

LAUNCHES = "launches"
WAITS = "waits"
BYTES_TO_DEVICE = "bytes to the device"
BYTES_TO_HOST = "bytes to the host"


class Arithmetic(Protocol):
    """How operators get their results."""

    def operator(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], on_device: bool) -> Any: ...

    def attention(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor: ...


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stream: object = None
        """None for the default one."""
        self.computing_on: DeviceMemory | None = None
        self.downloading: set[UntypedStorage] = set()
        """Host memory that a copy is still under way to."""


class Machine:
    def __init__(self, device_type: str, devices: int, memory_bytes: int, arithmetic: Arithmetic) -> None:
        self.device_type = device_type
        self.memories = [DeviceMemory(torch.device(device_type, index), memory_bytes) for index in range(devices)]
        self.arithmetic = arithmetic
        self.thread = _ThreadState()
        self.counts = Counter[str]()
        self.waits_by_line = Counter[str]()

    def memory(self, device: Any = None) -> DeviceMemory | None:
        """Of whatever torch takes for a device. None on the host."""
        if device is None or isinstance(device, int):
            return self.memories[device or 0]
        device = torch.device(device)
        return self.memories[device.index or 0] if device.type == self.device_type else None

    def place(self, result: object, memory: DeviceMemory) -> None:
        for tensor in tensors_in(result):
            memory.allocate(tensor, self.thread.stream)

    def wait(self) -> None:
        """The host blocks until the current stream is done."""
        self.thread.downloading.clear()
        self.counts[WAITS] += 1
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_globals["__name__"].startswith(("torch", __package__)):
            frame = frame.f_back
        self.waits_by_line[f"{frame.f_globals['__name__']}:{frame.f_lineno}"] += 1

    def run_as_kernel(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """As one launch, which allocates only its results."""
        (memory, *others) = map(memory_of, tensors_in((args, kwargs)))
        if memory is None or any(other is not memory for other in others):
            raise RuntimeError(f"{function.__name__} needs all its tensors on one device.")
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            result = function(*args, **kwargs)
        self.counts[LAUNCHES] += 1
        self.place(result, memory)
        return result
