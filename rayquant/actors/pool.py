"""The actors of one job, as the driver sees them."""

import asyncio
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from rayquant.actors.messages import Assignment, Outcome, Stored
from rayquant.actors.scheduler import Scheduler
from rayquant.actors.startup import ray_session
from rayquant.errors import RayquantError, first_line
from rayquant.plan import Hardware
from rayquant.settings import ClusterSettings

Receipt = TypeVar("Receipt")

_MOST_DEFAULT_THREADS = 8
_START_SECONDS = 180
_MEMORY_SETTINGS = {
    # Otherwise glibc hands every large tensor back to the kernel, and faults its pages in again for the next.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    # oneDNN compiles a kernel for each number of rows that an expert gets, and by default keeps 700 MB of them.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}


def local_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Placement:
    workers: int
    gpus: int
    cpus: int
    """What each actor reserves, which is less than its threads where the CPUs are too few."""


def place(nodes: list[dict[str, float]], workers: int | None, threads: int) -> Placement:
    """Fit actors on nodes with these resources. Ray itself would wait for ever for resources that are not there."""
    if gpus := sum(int(node.get("GPU", 0)) for node in nodes):
        if workers and workers > gpus:
            raise RayquantError(f"{workers} workers need a GPU each, and the cluster has {gpus}.")
        return Placement(workers or gpus, gpus=1, cpus=0)
    cores = [int(node.get("CPU", 0)) for node in nodes]
    wanted = workers or max(1, sum(max(1, count // threads) for count in cores if count))
    for cpus in range(threads, 0, -1):
        if sum(count // cpus for count in cores) >= wanted:
            return Placement(wanted, gpus=0, cpus=cpus)
    raise RayquantError(f"{wanted} workers need a CPU each, and the cluster has {sum(cores)}.")


class Pool:
    def __init__(self, actors: list[Any], threads: int) -> None:
        self.threads, self.size = threads, len(actors)
        self._actors = actors
        self._scheduler: Scheduler[asyncio.Future[int]] = Scheduler(list(range(len(actors))))

    def hardware(self) -> Hardware:
        """Wait for the actors to start, and return what they run on."""
        first, *others = self._on_every_actor("describe")
        for other in others:
            if (other.device, other.versions) != (first.device, first.versions):
                raise RayquantError(
                    f"The actors differ: one has {first.device} and {first.versions}, "
                    f"another {other.device} and {other.versions}."
                )
        hardware: Hardware = first
        return hardware

    def assign(self, assignment: Assignment) -> None:
        import ray

        self._on_every_actor("assign", ray.put(assignment))

    async def run(
        self,
        task: Callable[..., Outcome[Receipt]],
        *arguments: Any,
        doing: str,
        payloads: int = 0,
        home: Hashable | None = None,
        rank: tuple[int, ...] = (),
        on_start: Callable[[], None] = lambda: None,
    ) -> Outcome[Receipt]:
        """Run `task(worker, *arguments)` on an actor. `doing` completes the phrase "While ..." in an error."""
        ticket: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._scheduler.submit(ticket, home, rank)
        asyncio.get_running_loop().call_soon(self._dispatch)
        number = await ticket
        on_start()
        references = self._actors[number].run.options(num_returns=1 + payloads).remote(task, arguments)
        receipt, *stored = references if payloads else [references]
        with _failures_explained(doing):
            outcome = Outcome(await receipt, tuple(map(Stored, stored)))
        # After a pause, so that the tasks which waited for this one can claim the actor that holds their data.
        asyncio.get_running_loop().call_later(0.001, self._release, number)
        return outcome

    def _release(self, number: int) -> None:
        self._scheduler.release(number)
        self._dispatch()

    def _dispatch(self) -> None:
        for ticket, number in self._scheduler.assignments():
            if not ticket.cancelled():
                ticket.set_result(number)

    def _on_every_actor(self, method: str, *arguments: Any) -> list[Any]:
        import ray

        with _failures_explained("starting the actors"):
            calls = [getattr(actor, method).remote(*arguments) for actor in self._actors]
            ready, _ = ray.wait(calls, num_returns=len(calls), timeout=_START_SECONDS)
            if len(ready) < len(calls):
                raise RayquantError(
                    f"Only {len(ready)} of {len(calls)} actors started within {_START_SECONDS} s; "
                    "another job may hold the cluster's resources."
                )
            return list(ray.get(calls))


@contextmanager
def open_pool(settings: ClusterSettings, earlier_threads: int | None = None) -> Iterator[Pool]:
    """Ask for actors and return at once; they are killed on the way out, whatever they are doing."""
    cores = local_cores()
    threads = settings.threads or earlier_threads or min(cores, _MOST_DEFAULT_THREADS)
    with ray_session(settings.address, max(cores, settings.workers or 1)):
        import ray

        from rayquant.actors.actor import Actor

        placement = _place_on_cluster(settings.workers, threads)
        variables = {"OMP_NUM_THREADS": str(threads), **_MEMORY_SETTINGS}
        if placement.cpus < threads and not placement.gpus:
            variables["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads would starve the other actors
        options = {"num_cpus": placement.cpus, "num_gpus": placement.gpus, "runtime_env": {"env_vars": variables}}
        factory = Actor.options(**options)  # type: ignore[attr-defined]
        actors = [factory.remote(number, threads) for number in range(placement.workers)]
        try:
            yield Pool(actors, threads)
        finally:
            for actor in actors:
                ray.kill(actor)


def _place_on_cluster(workers: int | None, threads: int) -> Placement:
    """On what is free. If that is too little, on everything, for which the actors then wait."""
    import ray
    from ray._private.state import available_resources_per_node

    whole = place([node["Resources"] for node in ray.nodes() if node["Alive"]], workers, threads)
    with suppress(RayquantError):
        free = place(list(available_resources_per_node().values()), workers, threads)
        if free.gpus == whole.gpus:
            return free
    return whole


@contextmanager
def _failures_explained(doing: str) -> Iterator[None]:
    from ray import exceptions

    try:
        yield
    except exceptions.RayTaskError as error:
        cause = error.cause
        reason = first_line(cause)
        if not isinstance(cause, RayquantError):
            reason = f"{type(cause).__name__}: {reason}"
        if type(cause).__name__ == "OutOfMemoryError":
            reason = "the device ran out of memory; lower --memory-budget"
        raise RayquantError(f"While {doing}: {reason}.") from error
    except exceptions.OutOfMemoryError as error:
        raise RayquantError(
            f"While {doing}: the node ran out of memory; lower --workers or --memory-budget."
        ) from error
    except exceptions.RayActorError as error:
        # A constructor's own error is the last line of Ray's account.
        detail = f" ({str(error).strip().splitlines()[-1]})" if error.actor_init_failed else ""
        raise RayquantError(f"While {doing}: an actor died{detail}; the same command resumes the job.") from error
    except exceptions.RayError as error:
        raise RayquantError(f"While {doing}: {first_line(error)}.") from error
