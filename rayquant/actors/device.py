"""The device that an actor owns."""

import platform
import resource
import sys
from importlib.metadata import version
from typing import Any

import torch

from rayquant.actors.host_memory import HostMemory
from rayquant.actors.launcher import default_threads, place
from rayquant.actors.startup import private_cpus, private_spill
from rayquant.blueprint import Cluster, Hardware, Node
from rayquant.errors import RayquantError, first_line
from rayquant.kernels.fast_path import failed_checks
from rayquant.kernels.products import fast_dtype
from rayquant.models.forward.cpu_attention import use_chunked_attention
from rayquant.settings import ClusterSettings
from rayquant.version import __version__


def claim(threads: int, has_gpu: bool) -> torch.device:
    """An actor that was given no GPU may still see others', so the scheduler's word comes first."""
    torch.set_num_threads(threads)
    if not has_gpu:
        use_chunked_attention()
        return torch.device("cpu")
    return _working_gpu()


def _working_gpu() -> torch.device:
    """Tried out, so that a GPU which has failed does not get an actor again."""
    device = torch.device("cuda", 0)
    try:
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()
    # A build without CUDA fails an assertion, and a missing driver raises a RuntimeError.
    except (AssertionError, RuntimeError) as error:
        raise RayquantError(
            f"torch cannot use the GPU ({first_line(error)}); mend that, or pass --device cpu"
        ) from None
    return device


def allow_fast_products(compute_dtype: torch.dtype) -> None:
    """A 16-bit model's statistics are no finer than this. On AMD processors it swaps MKL for oneDNN, twice as fast."""
    backends: Any = torch.backends
    backends.cuda.matmul.fp32_precision = "ieee" if compute_dtype == torch.float32 else "tf32"
    backends.mkldnn.matmul.fp32_precision = "bf16" if compute_dtype == torch.bfloat16 else "ieee"


def describe(device: torch.device) -> Hardware:
    versions = {"rayquant": __version__, "torch": str(torch.__version__), "transformers": version("transformers")}
    native_bf16 = fast_dtype(device) == torch.bfloat16
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return Hardware("cuda", gpu.name, native_bf16, gpu.total_memory, versions)
    return Hardware(
        "cpu", f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}", native_bf16, None, versions
    )


def private_cluster(settings: ClusterSettings) -> Cluster:
    """What a private Ray would be like, without starting one."""
    threads, resources = (
        settings.threads or default_threads(),
        {"CPU": float(private_cpus(settings)), "GPU": torch.cuda.device_count()},
    )
    placement = place([resources], settings, threads)
    memory = HostMemory.for_private_ray(settings)
    node = Node(platform.node(), placement.workers, memory.process_bytes, memory.store_bytes)
    hardware = describe(_working_gpu() if placement.gpus else torch.device("cpu"))
    return Cluster(hardware, threads, (node,), private_spill(settings, memory))


def notices() -> tuple[str, ...]:
    """All so far. The pool passes each on once."""
    return tuple(failed_checks)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int:
    """Bytes: on a GPU since the last reset, on a CPU since the process started."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
