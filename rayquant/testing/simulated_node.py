"""An executor with a worker on each stand-in device. The real scheduler gives out their tasks, on a simulated clock."""

import asyncio
import heapq
import weakref
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from rayquant.actors.ray_session import SPILL_THRESHOLD
from rayquant.actors.scheduler import Scheduler, Slot, let_others_react, rank_of
from rayquant.events import Listener
from rayquant.job_plan import Cluster, Node
from rayquant.kernels.backend import AcceleratorBackend
from rayquant.tasks.activation_store import Payload
from rayquant.tasks.local import fetch_in_process
from rayquant.tasks.task import Assignment, CallLedger, Reply, Role, Task, Usage
from rayquant.tasks.worker import Worker, describe
from rayquant.testing.machine import Machine

STORED_BYTES = "bytes put in the object store"
SPILLED_BYTES = "bytes spilled to disk"
_NODE = "simulated"
_IDLE_SECONDS = 0.001
Timer = Callable[[Task[Any], Usage], float]
"""Is told of each task that has just run, and gives the seconds that it is to have taken."""


@dataclass(eq=False)
class _Submission:
    task: Task[Any]
    result: asyncio.Future[Any]


@dataclass(order=True)
class _Running:
    end: float
    number: int
    slot: Slot = field(compare=False)
    submission: _Submission = field(compare=False)
    value: object = field(compare=False)


class SimulatedNode:
    def __init__(self, machine: Machine, store_bytes: int, listener: Listener, timer: Timer) -> None:
        self.listener = listener
        self.now = 0.0
        self.stored_bytes = 0
        self._traffic = Counter[str]()
        self._unspilled: dict[int, int] = {}
        """The size of each array in the store's memory, oldest first."""
        self._backends = [AcceleratorBackend(memory.device) for memory in machine.memories]
        self._node = Node(_NODE, len(self._backends), store_bytes, store_bytes)
        self._timer = timer
        self._ledger = CallLedger(listener)
        self._scheduler: Scheduler[_Submission] = Scheduler()
        self._workers: list[Worker] = []
        self._running: list[_Running] = []
        self._numbers = count()

    def cluster(self) -> Cluster:
        return Cluster(describe(self._backends[0]), 1, (self._node,))

    def nodes(self) -> Sequence[Node]:
        return [self._node]

    def count(self, role: Role) -> int:
        return len(self._backends)

    def assign(self, assignment: Assignment) -> None:
        for number, backend in enumerate(self._backends):
            self._workers.append(Worker(assignment, backend, fetch_in_process, _NODE))
            self._scheduler.add(Slot(number, "dense"))
            self._scheduler.add(Slot(number, "storage"))

    def wait[Result](self, job: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run(self._simulate(job))

    async def run[Result](self, task: Task[Result], home: Hashable | None = None) -> Result:
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._scheduler.submit(_Submission(task, result), task.role, home, rank_of(task))
        return await result

    def take_traffic(self) -> Counter[str]:
        """Of the object store, since this was last asked."""
        traffic = self._traffic
        self._traffic = Counter()
        return traffic

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    async def _simulate[Result](self, job: Coroutine[Any, Any, Result]) -> Result:
        driver = asyncio.create_task(job)
        while not driver.done():
            await let_others_react()
            self._start_tasks()
            if self._running:
                self._finish_earliest()
            else:
                # The driver is waiting for storage.
                await asyncio.sleep(_IDLE_SECONDS)
        return driver.result()

    def _start_tasks(self) -> None:
        for submission, slot in self._scheduler.assignments():
            task = submission.task
            upcoming = self._scheduler.reserve(slot) if task.role == "experts" else None
            worker = self._workers[slot.actor]
            *payloads, reply = worker.run(self._ledger.call(task, slot.actor, upcoming.task if upcoming else None))
            assert isinstance(reply, Reply)
            worker.wait_for_uploads()
            for payload in payloads:
                assert isinstance(payload, Payload)
                self._store(payload)
            end = self.now + self._timer(task, reply.usage)
            value = self._ledger.result(reply, payloads)
            heapq.heappush(self._running, _Running(end, next(self._numbers), slot, submission, value))

    def _finish_earliest(self) -> None:
        running = heapq.heappop(self._running)
        self.now = running.end
        self._scheduler.release(running.slot)
        if not running.submission.result.done():
            running.submission.result.set_result(running.value)

    def _store(self, payload: Payload) -> None:
        for raw in payload.tensors:
            size = raw.content.nbytes
            number = next(self._numbers)
            self.stored_bytes += size
            self._traffic[STORED_BYTES] += size
            self._unspilled[number] = size
            weakref.finalize(raw.content, self._free, number, size)
        while sum(self._unspilled.values()) > SPILL_THRESHOLD * self._node.store_bytes:
            self._traffic[SPILLED_BYTES] += self._unspilled.pop(next(iter(self._unspilled)))

    def _free(self, number: int, size: int) -> None:
        self.stored_bytes -= size
        self._unspilled.pop(number, None)
