"""Injecting faults at named stages of a job. What runs inside an actor is a closure, which Ray sends by value."""

import inspect
import os
import pkgutil
import signal
from collections import Counter
from dataclasses import replace
from unittest import mock

from rayquant.actors.pool import Pool


class Faults:
    def __init__(self, monkeypatch):
        self.calls, self._hooks, call = Counter(), [], Pool._call

        async def hooked(pool, order, slot, member):
            self.calls[order.stage.name, order.stage.layer] += 1
            hook = next((hook for hook in self._hooks if hook.applies(order.stage)), None)
            if not hook:
                return await call(pool, order, slot, member)
            hook.times -= 1
            await _called(hook.before, pool, member)
            result = await call(pool, replace(order, task=hook.inside(order.task)), slot, member)
            await _called(hook.after, pool, member)
            return result

        monkeypatch.setattr(Pool, "_call", hooked)

    def at(self, stage, layer, *, inside=lambda task: task, before=None, after=None, times=1):
        """`inside` wraps the task. `before` and `after` run on the driver, and get the pool and the task's actor."""
        self._hooks.append(_Hook(stage, layer, inside, before, after, times))

    def have_all_fired(self):
        return all(hook.times <= 0 for hook in self._hooks)


class _Hook:
    def __init__(self, stage, layer, inside, before, after, times):
        self.stage, self.layer, self.inside, self.before, self.after, self.times = (
            stage,
            layer,
            inside,
            before,
            after,
            times,
        )

    def applies(self, stage):
        return self.times > 0 and stage.name.startswith(self.stage) and stage.layer == self.layer


async def _called(function, *arguments):
    if function and inspect.isawaitable(result := function(*arguments)):
        await result


def after_call(target, action, calls=(1,)):
    """Within the task, run `action` whenever one of these `calls` of the function `target` has returned."""

    def wrap(task):
        def sabotaged(worker, *arguments):
            owner, _, name = target.rpartition(".")
            owner, made = pkgutil.resolve_name(owner), []
            original = getattr(owner, name)

            def counted(*args, **kwargs):
                result = original(*args, **kwargs)
                made.append(None)
                if len(made) in calls:
                    action()
                return result

            with mock.patch.object(owner, name, counted):
                return task(worker, *arguments)

        return sabotaged

    return wrap


def signalled(number=signal.SIGKILL):
    return lambda: os.kill(os.getpid(), number)


def raising(error):
    def action():
        raise error

    return action
