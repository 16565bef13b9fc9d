"""The Ray actor. It imports torch only once it runs, so the driver can start it before importing torch itself."""

from collections.abc import Callable
from typing import Any

import ray

from rayquant.actors.messages import Assignment, Outcome
from rayquant.plan import Hardware


@ray.remote(max_restarts=0, max_task_retries=0)
class Actor:
    """Tasks are functions of their arguments and of storage. All that an actor keeps between them is a cache."""

    def __init__(self, number: int, threads: int) -> None:
        from rayquant.actors import device, transport, worker

        self.number, self.make_worker = number, worker.Worker
        self.device = device.claim(threads, has_gpu=bool(ray.get_gpu_ids()))
        self.hardware = device.describe(self.device)
        transport.register(self.device)

    def describe(self) -> Hardware:
        return self.hardware

    def assign(self, assignment: Assignment) -> None:
        self.worker = self.make_worker(assignment, self.device, self.number)

    def run(self, task: Callable[..., Outcome[Any]], arguments: tuple[Any, ...]) -> Any:
        # Returned, not `ray.put`: the driver then owns the payloads, and they outlive this actor.
        receipt, payloads = self.worker.run(task, arguments)
        return (receipt, *payloads) if payloads else receipt
