"""Running a job's coroutines, and their tasks on the pool."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rayquant.actors.messages import Outcome
from rayquant.actors.pool import Pool
from rayquant.events import Listener, Stage

Value = TypeVar("Value")


class Dispatcher:
    def __init__(self, pool: Pool, group: asyncio.TaskGroup, listener: Listener) -> None:
        self.pool, self.listener, self.start = pool, listener, group.create_task

    async def run(
        self,
        stage: Stage,
        task: Callable[..., Outcome[Value]],
        *arguments: Any,
        payloads: int = 0,
        home: Hashable | None = None,
        weight: int = 0,
    ) -> Outcome[Value]:
        """Earlier layers go first, and within a layer the heavier tasks."""
        return await self.pool.run(
            task,
            *arguments,
            doing=stage.name if stage.layer is None else f"{stage.name} in layer {stage.layer}",
            payloads=payloads,
            home=home,
            rank=(stage.layer or 0, -weight),
            on_start=lambda: self.listener(stage),
        )


async def gathered(awaitables: Iterable[Awaitable[Value]]) -> list[Value]:
    return list(await asyncio.gather(*awaitables))


def drive(pool: Pool, listener: Listener, job: Callable[[Dispatcher], Coroutine[Any, Any, Value]]) -> Value:
    """Run `job` to its end. The first failure cancels everything else, and is raised alone."""

    async def supervised() -> Value:
        try:
            async with asyncio.TaskGroup() as group:
                return await job(Dispatcher(pool, group, listener))
        except ExceptionGroup as failures:
            first = failures.exceptions[0]
            raise first from first.__cause__

    # A loop of our own in another thread, because the caller's thread may be running one, as a notebook does.
    loop = asyncio.new_event_loop()
    main = loop.create_task(supervised())
    try:
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(loop.run_until_complete, main).result()
            finally:
                loop.call_soon_threadsafe(main.cancel)
    finally:
        if not loop.is_running():
            loop.close()
