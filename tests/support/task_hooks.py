"""Fixtures that watch a job of `in_process`, or act in the middle of one."""

import pytest

from rayquant.tasks.local import LocalExecutor


@pytest.fixture
def task_hooks(monkeypatch):
    """Each is called with a task's stage before the task runs."""
    hooks = []
    run = LocalExecutor.run

    def hooked(executor, task, home=None):
        for hook in list(hooks):
            hook(task.stage)
        return run(executor, task, home)

    monkeypatch.setattr(LocalExecutor, "run", hooked)
    return hooks


@pytest.fixture
def stages(task_hooks):
    seen = []
    task_hooks.append(seen.append)
    return seen


@pytest.fixture
def before_task(task_hooks):
    """`before_task(layer, action)` acts once, before the first task of that layer."""

    def arrange(layer, action):
        def hook(stage):
            if stage.layer == layer:
                task_hooks.remove(hook)
                action()

        task_hooks.append(hook)

    return arrange
