"""Running a job's coroutines, and their tasks on the pool."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from rayquant.actors.failures import DataLost
from rayquant.actors.messages import Outcome, Result
from rayquant.actors.pool import Order, Pool, first_failure
from rayquant.events import Notice, Stage

Value = TypeVar("Value")
_RESTARTS = 3


class Dispatcher:
    def __init__(self, pool: Pool, group: asyncio.TaskGroup) -> None:
        self.pool, self.listener, self.start = pool, pool.listener, group.create_task

    async def run(
        self, stage: Stage, task: Callable[..., Outcome[Value]], *arguments: Any, **how: Any
    ) -> Result[Value]:
        """`how` are the other fields of an `Order`."""
        return await self.pool.run(Order(stage, task, arguments, **how))

    async def gathered(self, awaitables: Iterable[Awaitable[Value]]) -> list[Value]:
        """Side by side, and cancelled with the rest of the job."""
        started = [self.start(item) if asyncio.iscoroutine(item) else item for item in awaitables]
        return [await item for item in started]


def drive(
    pool: Pool, job: Callable[[Dispatcher], Coroutine[Any, Any, Value]], progress: Callable[[], int] = lambda: 0
) -> Value:
    """Run `job` to its end. The first failure cancels everything else, and is raised alone.

    If activations are lost, `job` is called again, and is to go on from what is stored. That is given up once it has
    happened a few times with no `progress` in between.
    """
    setbacks: list[int] = []
    while True:
        try:
            return pool.wait(supervised(pool, job))
        except DataLost as error:
            setbacks.append(progress())
            if setbacks.count(setbacks[-1]) > _RESTARTS:
                raise
            pool.listener(Notice(f"{error} Going back to what is stored."))
            pool.forget()


async def supervised(pool: Pool, job: Callable[[Dispatcher], Coroutine[Any, Any, Value]]) -> Value:
    try:
        async with asyncio.TaskGroup() as group:
            return await job(Dispatcher(pool, group))
    except ExceptionGroup as failures:
        first = first_failure(failures)
        raise first from first.__cause__
