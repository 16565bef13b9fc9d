"""Injecting faults at named stages of a job. What runs inside an actor is a closure, which Ray sends by value."""

import inspect
import os
import pkgutil
import signal
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

from rayquant.actors.pool import Pool


class Faults:
    def __init__(self, monkeypatch):
        self.calls = Counter()
        self._hooks = []
        call = Pool._call

        async def hooked(pool, task, slot, actor):
            self.calls[task.stage.name, task.stage.layer] += 1
            hook = next((hook for hook in self._hooks if hook.applies(task.stage)), None)
            if not hook:
                return await call(pool, task, slot, actor)
            hook.times -= 1
            await _called(hook.before, pool, actor)
            result = await call(pool, _wrapped(task, hook.inside), slot, actor)
            await _called(hook.after, pool, actor)
            return result

        monkeypatch.setattr(Pool, "_call", hooked)

    def at(self, stage, layer, *, inside=lambda run: run, before=None, after=None, times=1):
        """`inside` wraps the task's `run`. `before` and `after` run on the driver, with the pool and the actor."""
        self._hooks.append(_Hook(stage, layer, inside, before, after, times))

    def have_all_fired(self):
        return all(hook.times <= 0 for hook in self._hooks)


@dataclass
class _Hook:
    stage: str
    layer: int | None
    inside: Callable
    before: Callable | None
    after: Callable | None
    times: int

    def applies(self, stage):
        return self.times > 0 and stage.name.startswith(self.stage) and stage.layer == self.layer


def _wrapped(task, wrap):
    fields = {"role": task.role, "stage": task.stage, "is_background": task.is_background}
    return SimpleNamespace(original=task, run=wrap(task.run), **fields)


async def _called(function, *arguments):
    if function and inspect.isawaitable(result := function(*arguments)):
        await result


def after_call(target, action, calls=(1,)):
    """Within the task, run `action` whenever one of these `calls` of the function `target` has returned."""

    def wrap(run):
        # Counted over the task's retries too.
        made = []

        def sabotaged(context):
            owner_name, _, name = target.rpartition(".")
            owner = pkgutil.resolve_name(owner_name)
            original = getattr(owner, name)

            def counted(*args, **kwargs):
                result = original(*args, **kwargs)
                made.append(None)
                if len(made) in calls:
                    action()
                return result

            with mock.patch.object(owner, name, counted):
                return run(context)

        return sabotaged

    return wrap


def signalled(number=signal.SIGKILL):
    return lambda: os.kill(os.getpid(), number)


def raising(error):
    def action():
        raise error

    return action
