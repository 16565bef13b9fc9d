"""Fixtures that watch a job of `in_process`, or act in the middle of one."""

import in_process
import pytest


@pytest.fixture
def task_hooks(monkeypatch):
    """Each is called with a task's stage before the task runs."""
    hooks = []
    run = in_process.InProcessPool.run

    def hooked(pool, order):
        for hook in list(hooks):
            hook(order.stage)
        return run(pool, order)

    monkeypatch.setattr(in_process.InProcessPool, "run", hooked)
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
