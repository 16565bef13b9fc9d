"""Finding the committed layers that a run can go on from."""

from rayquant.events import Listener, Notice
from rayquant.job_plan import Plan
from rayquant.pipeline.dispatch import Dispatcher, drive
from rayquant.pipeline.layer_loop import stop_if_blown_up
from rayquant.pipeline.state.work_directory import Commit, WorkDirectory
from rayquant.settings import Settings
from rayquant.tasks.parts import VerifyParts
from rayquant.tasks.task import Executor


def resume(work: WorkDirectory, executor: Executor, plan: Plan, settings: Settings, listener: Listener) -> list[Commit]:
    """The layers before the first that is missing or damaged. Later work followed from that one, and is dropped."""
    layers = len(plan.layers)
    commits = _intact(work.commits(), executor)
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


def _intact(commits: list[Commit], executor: Executor) -> list[Commit]:
    async def verify(tasks: Dispatcher) -> list[bool]:
        return await tasks.gathered(tasks.run(VerifyParts(commit.parts)) for commit in commits)

    are_intact = drive(executor, verify)
    return commits if all(are_intact) else commits[: are_intact.index(False)]
