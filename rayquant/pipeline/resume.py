"""Finding the committed layers that a run can go on from."""

from rayquant.actors import storage_tasks
from rayquant.actors.pool import Pool
from rayquant.blueprint import Plan
from rayquant.events import Listener, Notice, Stage
from rayquant.pipeline.dispatch import Dispatcher, drive
from rayquant.pipeline.layer_loop import stop_if_blown_up
from rayquant.pipeline.state.work_directory import Commit, WorkDirectory
from rayquant.settings import Settings


def resume(work: WorkDirectory, pool: Pool, plan: Plan, settings: Settings, listener: Listener) -> list[Commit]:
    """The layers before the first that is missing or damaged. Later work followed from that one, and is dropped."""
    layers = len(plan.layers)
    commits = _intact(work.commits(), pool)
    if work.drop_layers(len(commits), layers):
        listener(Notice(f"The saved layer {len(commits)} is damaged, so work restarts there."))
    for commit in commits:
        stop_if_blown_up(commit, settings)
    if work.earlier_execution() != plan.execution:
        work.drop_saves()
        if commits:
            reason = "The hardware, threads, memory budget or library versions changed"
            listener(Notice(f"{reason}, so the bytes may differ from an unbroken run's."))
    if commits:
        listener(Notice(f"Resuming with {len(commits)} of {layers} layers committed."))
    work.store_plan(plan)
    return commits


def _intact(commits: list[Commit], pool: Pool) -> list[Commit]:
    async def verify(tasks: Dispatcher) -> list[bool]:
        checks = (tasks.run(Stage("verifying"), storage_tasks.verify, one.parts, role="storage") for one in commits)
        return [result.receipt for result in await tasks.gathered(checks)]

    are_intact = drive(pool, verify)
    return commits if all(are_intact) else commits[: are_intact.index(False)]
