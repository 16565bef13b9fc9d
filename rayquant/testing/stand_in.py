"""Making this process believe that it has accelerators.

    with stand_in("cuda") as machine:
        torch.ones(3, device="cuda").sum().item()
    print(machine.counts)

Code takes its device branches, and is refused what a device refuses: mixed devices, `numpy()`, too much memory, reading
a download before it has arrived, and memory of another stream. Launches, waits and transfers are counted. It cannot
show a device's numerics, Triton's machine code, workspaces, fragmentation or time.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any
from unittest.mock import patch

import torch

from rayquant.kernels.fast_path import FastPath
from rayquant.testing.calls import Calls
from rayquant.testing.device_module import device_functions
from rayquant.testing.machine import Arithmetic, Machine
from rayquant.testing.operators import CpuArithmetic, Operators

ChooseKernel = Callable[[Machine, FastPath[Any]], Callable[..., Any]]


def plain_as_one_launch(machine: Machine, path: FastPath[Any]) -> Callable[..., Any]:
    """Triton's kernels are compared with their plain functions elsewhere, so here those stand in for them."""
    if not isinstance(path.fast, str):
        return update_wrapper(partial(machine.run_as_kernel, path.fast), path.fast)
    return update_wrapper(partial(machine.run_as_kernel, path.plain), path.plain)


@contextmanager
def stand_in(
    device_type: str = "cuda",
    devices: int = 1,
    memory_bytes: int = 80 << 30,
    arithmetic: Arithmetic | None = None,
    kernel_for: ChooseKernel = plain_as_one_launch,
) -> Iterator[Machine]:
    """For this thread, and for those that are started meanwhile."""
    machine = Machine(device_type, devices, memory_bytes, arithmetic or CpuArithmetic())
    run_thread = threading.Thread.run
    functions = device_functions(machine)
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device(device_type),
        **{name: functions[name] for name in ("is_available", "device_count", "current_stream", "synchronize")},
    }

    def run_on_machine(thread: threading.Thread) -> None:
        with Operators(machine), Calls(machine):
            run_thread(thread)

    def on(path: FastPath[Any], device: torch.device, *variant: Hashable) -> Callable[..., Any]:
        return kernel_for(machine, path) if device.type == "cuda" else path.plain

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.get_device_module(device_type), **functions))
        stack.enter_context(patch.multiple(torch.accelerator, **accelerator))
        stack.enter_context(patch.object(threading.Thread, "run", run_on_machine))
        stack.enter_context(patch.object(FastPath, "on", on))
        stack.enter_context(Operators(machine))
        stack.enter_context(Calls(machine))
        yield machine
