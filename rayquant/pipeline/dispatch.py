"""Running a job's coroutines, their tasks on an executor, and their storage calls beside both."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rayquant.errors import RayquantError, first_failure, first_line
from rayquant.events import Notice
from rayquant.tasks.task import DataLost, Executor, Task

type DriverJob[Value] = Callable[[Dispatcher], Coroutine[Any, Any, Value]]
_RESTARTS = 3


class Dispatcher:
    def __init__(self, executor: Executor, group: asyncio.TaskGroup, storage_thread: ThreadPoolExecutor) -> None:
        self.executor = executor
        self.listener = executor.listener
        self.start = group.create_task
        """What is started so is cancelled with the rest of the job."""
        self._storage_thread = storage_thread

    async def run[Value](self, task: Task[Value], home: Hashable | None = None) -> Value:
        try:
            return await self.executor.run(task, home)
        except RayquantError as error:
            stage = task.stage
            doing = stage.name if stage.layer is None else f"{stage.name} in layer {stage.layer}"
            raise type(error)(f"While {doing}: {first_line(error)}.") from error.__cause__

    async def gathered[Value](self, awaitables: Iterable[Awaitable[Value]]) -> list[Value]:
        """Side by side."""
        started = [self.start(item) if asyncio.iscoroutine(item) else item for item in awaitables]
        return [await item for item in started]

    def in_storage_thread[Value](self, function: Callable[[], Value]) -> Awaitable[Value]:
        """In the order of asking, and even if the job is cancelled. Slow storage then holds up no actor."""
        return asyncio.shield(asyncio.wrap_future(self._storage_thread.submit(function)))

    async def apart[Value](self, job: DriverJob[Value]) -> Value:
        """A failure in `job` cancels only what that has started."""
        return await _supervised(self.executor, self._storage_thread, job)


def drive[Value](executor: Executor, job: DriverJob[Value], progress: Callable[[], int] = lambda: 0) -> Value:
    """Run `job` to its end. The first failure cancels everything else, and is raised alone.

    If activations are lost, `job` is called again, and is to go on from what is stored. That is given up once it has
    happened a few times with no `progress` in between.
    """
    setbacks: list[int] = []
    while True:
        try:
            with ThreadPoolExecutor(1) as storage_thread:
                return executor.wait(_supervised(executor, storage_thread, job))
        except DataLost as error:
            setbacks.append(progress())
            if setbacks.count(setbacks[-1]) > _RESTARTS:
                raise
            executor.listener(Notice(f"{error} Going back to what is stored."))


async def _supervised[Value](executor: Executor, storage_thread: ThreadPoolExecutor, job: DriverJob[Value]) -> Value:
    try:
        async with asyncio.TaskGroup() as group:
            return await job(Dispatcher(executor, group, storage_thread))
    except ExceptionGroup as failures:
        first = first_failure(failures)
        raise first from first.__cause__
