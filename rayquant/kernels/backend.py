"""The device that a worker owns: the CPU, or any accelerator that torch has a device module for."""

import platform
import resource
import sys
from typing import Any

import torch

from rayquant.errors import RayquantError, first_line
from rayquant.kernels.products import fast_dtype


class Backend:
    """The CPU. Its threads share one memory with the object store, so nothing is staged or fetched ahead."""

    is_accelerator = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def processor(self) -> str:
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"

    @property
    def has_native_bf16(self) -> bool:
        return fast_dtype(self.device) == torch.bfloat16

    @property
    def memory_bytes(self) -> int | None:
        """None where it is the host's."""
        return None

    def allocated_bytes(self) -> int | None:
        """Of the tensors that are alive, where torch counts them."""
        return None

    def peak_bytes(self) -> int:
        """On a CPU since the process started, and elsewhere since `reset_peak`."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def reset_peak(self) -> None:
        pass


class AcceleratorBackend(Backend):
    """CUDA, ROCm, Intel's `xpu` or Ascend's `npu`, whose device modules all have the same functions."""

    is_accelerator = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._module: Any = torch.get_device_module(device)

    @property
    def processor(self) -> str:
        return str(self._module.get_device_properties(self.device).name)

    @property
    def memory_bytes(self) -> int:
        return int(self._module.get_device_properties(self.device).total_memory)

    def allocated_bytes(self) -> int:
        return int(self._module.memory_allocated(self.device))

    def peak_bytes(self) -> int:
        return int(self._module.max_memory_allocated(self.device))

    def reset_peak(self) -> None:
        self._module.reset_peak_memory_stats(self.device)


def open_backend(device_type: str) -> Backend:
    """An accelerator is tried out, so that one which has failed does not get a worker again."""
    if device_type == "cpu":
        return Backend(torch.device("cpu"))
    try:
        device = torch.device(device_type, 0)
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()
    # A build without the device fails an assertion or an import, and a missing driver raises a RuntimeError.
    except (AssertionError, ImportError, RuntimeError) as error:
        raise RayquantError(
            f"torch cannot use the {device_type} device ({first_line(error)}); mend that, or pass --device cpu"
        ) from None
    return AcceleratorBackend(device)


def accelerator_type() -> str:
    """The kind that this torch was built for."""
    built_for = torch.accelerator.current_accelerator()
    return built_for.type if built_for else "cuda"


def allow_fast_products(compute_dtype: torch.dtype) -> None:
    """A 16-bit model's statistics are no finer than this. On AMD processors it swaps MKL for oneDNN, twice as fast."""
    backends: Any = torch.backends
    backends.cuda.matmul.fp32_precision = "ieee" if compute_dtype == torch.float32 else "tf32"
    backends.mkldnn.matmul.fp32_precision = "bf16" if compute_dtype == torch.bfloat16 else "ieee"
