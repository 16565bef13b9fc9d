"""What `torch.cuda`, or another device's module, answers on a stand-in machine."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, Self

import torch

from rayquant.testing.machine import Machine
from rayquant.testing.memory import DeviceMemory

_HOPPER = (9, 0)


class _Stream(torch.Stream):
    """Its work is done as soon as it is asked for, so it is also its own event."""

    def __new__(cls, machine: Machine, is_default: bool) -> Self:
        return super().__new__(cls, "cpu")

    def __init__(self, machine: Machine, is_default: bool) -> None:
        self._machine = machine
        self._is_default = is_default

    def synchronize(self) -> None:
        # A thread that waits for a side stream holds up no launch.
        if self._is_default:
            self._machine.wait()

    def record_event(self, event: Any = None) -> Any:
        return self

    def is_capturing(self) -> bool:
        return False

    def query(self) -> bool:
        return True


def device_functions(machine: Machine) -> dict[str, Any]:
    default_stream = _Stream(machine, is_default=True)

    def memory(device: Any) -> DeviceMemory:
        found = machine.memory(device)
        if not found:
            raise ValueError(f"Expected a {machine.device_type} device, but got {device}.")
        return found

    def reset_peak(device: Any = None) -> None:
        memory(device).peak_bytes = memory(device).allocated_bytes

    def properties(device: Any = None) -> SimpleNamespace:
        return SimpleNamespace(name="stand-in", total_memory=memory(device).total_bytes)

    @contextmanager
    def on_stream(stream: _Stream) -> Iterator[None]:
        before = machine.thread.stream
        machine.thread.stream = stream
        try:
            yield
        finally:
            machine.thread.stream = before

    return {
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: True,
        "device_count": lambda: len(machine.memories),
        "device_of": nullcontext,
        "get_device_capability": lambda device=None: _HOPPER,
        "get_device_properties": properties,
        "memory_allocated": lambda device=None: memory(device).allocated_bytes,
        "max_memory_allocated": lambda device=None: memory(device).peak_bytes,
        "reset_peak_memory_stats": reset_peak,
        "Stream": lambda device=None: _Stream(machine, is_default=False),
        "stream": on_stream,
        "current_stream": lambda device=None: machine.thread.stream or default_stream,
        "synchronize": lambda device=None: machine.wait(),
        "is_current_stream_capturing": lambda: False,
        # Random numbers come from the host's generator.
        "get_rng_state": lambda device=None: None,
        "set_rng_state": lambda state, device=None: None,
    }
