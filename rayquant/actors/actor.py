"""The Ray actor. It imports torch only once it runs, so the driver can start it before importing torch itself."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray

from rayquant.actors.messages import Assignment, Outcome, Usage, reception, traffic
from rayquant.blueprint import Hardware
from rayquant.storage.filesystems import Credentials

Task = Callable[..., Outcome[Any]]


class Actor:
    """Tasks are functions of their arguments and of storage. All that an actor keeps between them is a cache."""

    def __init__(self, threads: int) -> None:
        if gpus := ray.get_gpu_ids():
            # Ray can be told to leave this alone, and then every actor would take the node's first GPU.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        # What these imports make lives as long as the actor, and searching it for garbage takes a second.
        gc.disable()
        from rayquant.actors import device, transport, worker

        gc.freeze()
        gc.enable()
        self.devices = device
        self.make_worker = worker.Worker
        self.device = device.claim(threads, has_gpu=bool(gpus))
        self.hardware = device.describe(self.device)
        self.worker: worker.Worker | None = None
        traffic.node = ray.get_runtime_context().get_node_id()
        transport.register()

    def describe(self) -> tuple[Hardware, str]:
        return self.hardware, traffic.node

    def assign(self, assignment: Assignment, credentials: Credentials) -> None:
        credentials.adopt()
        self.worker = self.make_worker(assignment, self.device)

    @ray.method(concurrency_group="pulse")
    def pulse(self) -> None:
        """Answered on a thread of its own, whatever task is running."""

    @ray.method(concurrency_group="pulse")
    def dismiss(self) -> None:
        if self.worker:
            self.worker.reader.close()

    def run(self, task: Task, arguments: tuple[Any, ...], epoch: int, upcoming: tuple[int, range] | None) -> Any:
        """`upcoming` is the layer and experts of the task that is likely to come next."""
        assert self.worker
        reception.device = self.device
        self.devices.reset_peak_memory(self.device)
        self.worker.begin_task(epoch, upcoming)
        return self._results(task, arguments)

    @ray.method(concurrency_group="storage")
    def run_beside(self, task: Task, arguments: tuple[Any, ...]) -> Any:
        """For a task that only moves bytes, and leaves the device and the caches alone."""
        return self._results(task, arguments)

    def _results(self, task: Task, arguments: tuple[Any, ...]) -> Iterator[Any]:
        """Ray stores each as it comes. They are returned, not `ray.put`, so that they outlive this actor."""
        assert self.worker
        started = time.perf_counter()
        receipt, payloads = task(self.worker, *arguments)
        yield from payloads
        seconds, peak = time.perf_counter() - started, self.devices.peak_memory(self.device)
        yield receipt
        yield Usage(seconds, self.worker.reader.take_count(), traffic.take_count(), peak, self.devices.notices())


# Under another name, so that Ray sends the class by reference and not as a copy with copies of its globals.
RemoteActor: Any = ray.remote(max_restarts=0, concurrency_groups={"pulse": 1, "storage": 1})(Actor)  # type: ignore[call-overload]
