"""The actors of one job, as the driver sees them. A task whose actor is lost runs again on another."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rayquant.actors.failures import ActorLost
from rayquant.actors.launcher import Launcher, default_threads
from rayquant.actors.messages import Assignment, Outcome, Result, Stored
from rayquant.actors.roster import HeadLost, Member, Roster
from rayquant.actors.scheduler import Role, Scheduler, Slot
from rayquant.actors.startup import ray_session
from rayquant.blueprint import Cluster, Node, SpillDisk
from rayquant.errors import RayquantError
from rayquant.events import Listener, Notice, Stage, TaskDone
from rayquant.settings import ClusterSettings
from rayquant.storage.filesystems import Credentials

Value = TypeVar("Value")
_FAREWELL_SECONDS = 5
# Before each further attempt at a task. What kills two actors may have killed others, whose loss is not yet known.
_RETRY_PAUSE_SECONDS = (0, 5)
_ATTEMPTS = 1 + len(_RETRY_PAUSE_SECONDS)


@dataclass(frozen=True)
class Order:
    """A call of `task(worker, *arguments)`, and how to schedule it."""

    stage: Stage
    task: Callable[..., Outcome[Any]]
    arguments: tuple[Any, ...]
    payloads: int = 0
    role: Role = "dense"
    home: Hashable | None = None
    weight: int = 0
    reads: tuple[int, range] | None = None
    """A layer and some of its experts, which the actor can read ahead."""
    spare: bool = False
    """Whether it yields to all other work."""

    @property
    def rank(self) -> tuple[int, int, int]:
        """Earlier layers go first, and within a layer the heavier tasks."""
        return self.spare, self.stage.layer or 0, -self.weight


@dataclass(eq=False)
class _Ticket:
    order: Order
    result: asyncio.Future[Result[Any]]
    attempts: int = 0


class Pool:
    """It has an event loop in a thread of its own, since the caller's thread may be running one, as a notebook does."""

    def __init__(
        self, launcher: Launcher, settings: ClusterSettings, listener: Listener, spill: SpillDisk | None
    ) -> None:
        self.listener, self.settings = listener, settings
        self._spill = spill
        self._scheduler: Scheduler[_Ticket] = Scheduler()
        self._members: dict[int, Member] = {}
        self._calls: set[asyncio.Task[None]] = set()
        self._notices: set[str] = set()
        self._epoch, self._loop = 0, asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._open(launcher), self._loop).result()

    def count(self, role: Role) -> int:
        """The actors that now take this kind of work, and at least one."""
        return max(1, len(self._scheduler.serving(role)))

    def nodes(self) -> list[Node]:
        """Those that now have working actors."""
        actors = Counter(member.node for member in self._members.values())
        return [replace(node, actors=count) for node, count in actors.items()]

    def cluster(self) -> Cluster:
        """Wait for the actors to start, and return what they run on."""
        return replace(self.wait(self._roster.cluster()), spill=self._spill)

    def assign(self, assignment: Assignment) -> None:
        import ray

        folders = (model.folder for model in (assignment.source, assignment.candidate) if model)
        services = {folder.service for folder in (*folders, assignment.work) if folder.service}
        # The credentials go with the call itself: the object store may spill to disk, and Ray logs runtime settings.
        self.wait(self._roster.brief(ray.put(assignment), Credentials.for_services(services)))

    def wait(self, job: Coroutine[Any, Any, Value]) -> Value:
        """Run `job` to its end, or until the cluster fails."""
        try:
            return asyncio.run_coroutine_threadsafe(self._supervised(job), self._loop).result()
        except KeyboardInterrupt:
            # So that nothing is written while the caller unwinds.
            asyncio.run_coroutine_threadsafe(_cancel_other_tasks(), self._loop).result()
            raise

    def forget(self) -> None:
        """Have the actors drop what they keep, because work starts again from an earlier point."""
        self._epoch += 1

    async def run(self, order: Order) -> Result[Any]:
        ticket = _Ticket(order, self._loop.create_future())
        self._submit(ticket)
        return await ticket.result

    def close(self) -> None:
        """Cancel whatever runs, and kill the actors."""
        import ray

        asyncio.run_coroutine_threadsafe(_cancel_other_tasks(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        failure = None if self._supervision.cancelled() else self._supervision.exception()
        if not (failure and isinstance(first_failure(failure), HeadLost)):
            with suppress(ray.exceptions.RayError):
                ray.get(
                    [member.handle.dismiss.remote() for member in self._members.values()], timeout=_FAREWELL_SECONDS
                )
            for member in self._roster.members:
                self._roster.launcher.stop(member.handle)
        self._loop.close()

    async def _open(self, launcher: Launcher) -> None:
        self._roster = Roster(launcher, self.settings, lambda event: self.listener(event), self._note_change)
        self._supervision = asyncio.create_task(self._roster.supervise())

    async def _supervised(self, job: Coroutine[Any, Any, Value]) -> Value:
        task = asyncio.create_task(job)
        await asyncio.wait([task, self._supervision], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            task.cancel()
            await asyncio.wait([task])
            raise first_failure(self._supervision.exception() or asyncio.CancelledError())
        return task.result()

    def _note_change(self, member: Member) -> None:
        if member.is_working:
            self._members[member.number] = member
            for role in (member.role, "storage"):
                self._scheduler.add(Slot(member.number, role))
        else:
            self._members.pop(member.number, None)
            self._scheduler.remove(member.number)
        self._dispatch()

    def _submit(self, ticket: _Ticket) -> None:
        self._scheduler.submit(ticket, ticket.order.role, ticket.order.home, ticket.order.rank)
        self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        for ticket, slot in self._scheduler.assignments():
            call = self._loop.create_task(self._attempt(ticket, slot, self._members[slot.actor]))
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)

    async def _attempt(self, ticket: _Ticket, slot: Slot, member: Member) -> None:
        """The slot stays taken until the actor is done, even if nobody waits for the result any more."""
        try:
            if not ticket.result.done():
                result = await self._call(ticket.order, slot, member)
                if not ticket.result.done():
                    ticket.result.set_result(result)
        except Exception as error:
            ticket.attempts += 1
            if isinstance(error, ActorLost) and ticket.attempts < _ATTEMPTS:
                self._loop.call_later(_RETRY_PAUSE_SECONDS[ticket.attempts - 1], self._submit, ticket)
            elif not ticket.result.done():
                ticket.result.set_exception(_explained(error, ticket.order.stage))
        if member.loss.done():
            self._scheduler.remove(member.number)
        # After a pause, so that the tasks which waited for this one can claim the actor that holds their data.
        await asyncio.sleep(0.001)
        self._scheduler.release(slot)
        self._dispatch()

    async def _call(self, order: Order, slot: Slot, member: Member) -> Result[Any]:
        started, returns = time.time(), order.payloads + 2
        self.listener(order.stage)
        if slot.role == "storage":
            references = member.handle.run_beside.options(num_returns=returns).remote(order.task, order.arguments)
        else:
            upcoming = self._scheduler.reserve(slot) if order.reads else None
            references = member.handle.run.options(num_returns=returns).remote(
                order.task, order.arguments, self._epoch, upcoming.order.reads if upcoming else None
            )
        *payloads, receipt, usage = references
        limit = self.settings.task_timeout
        usage = await member.answer(usage, limit, f"a task ran for over {limit:g} s; see --task-timeout")
        receipt = await member.answer(receipt, limit, "it did not hand over a result")
        *figures, notices = usage
        for notice in set(notices) - self._notices:
            self._notices.add(notice)
            self.listener(Notice(notice))
        self.listener(TaskDone(order.stage, slot.role, member.number, member.node.name, started, *figures))
        stored = tuple(Stored[Any](payload, member.number, member.node_id) for payload in payloads)
        return Result(receipt, stored, usage, member.number)


@contextmanager
def open_pool(settings: ClusterSettings, listener: Listener, earlier_threads: int | None = None) -> Iterator[Pool]:
    """Ask for actors and return at once; they are killed on the way out, whatever they are doing."""
    with ray_session(settings) as spill:
        launcher = Launcher(settings, settings.threads or earlier_threads or default_threads())
        pool = Pool(launcher, settings, listener, spill)
        try:
            yield pool
        finally:
            pool.close()


def first_failure(error: BaseException) -> BaseException:
    """What set off a group of failures."""
    return first_failure(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _explained(error: Exception, stage: Stage) -> Exception:
    if not isinstance(error, RayquantError):
        return error
    doing = stage.name if stage.layer is None else f"{stage.name} in layer {stage.layer}"
    lost = f"the actor was lost {_ATTEMPTS} times, the last because " if isinstance(error, ActorLost) else ""
    explained = type(error)(f"While {doing}: {lost}{error}.")
    explained.__cause__ = error.__cause__
    return explained


async def _cancel_other_tasks() -> None:
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait(others, timeout=1)
