"""Jobs with the real driver and the real tasks, but one worker in this process instead of Ray's actors."""

import asyncio
import copy
import time
from collections import namedtuple
from contextlib import closing, contextmanager

import torch

from rayquant.actors.device import private_cluster
from rayquant.actors.messages import Result, Stored, Usage
from rayquant.actors.worker import Worker
from rayquant.pipeline import evaluation
from rayquant.pipeline.monitoring.event_stream import EventStream
from rayquant.pipeline.quantize import Job
from rayquant.pipeline.request import Request
from rayquant.pipeline.source import Source
from rayquant.settings import EvalSettings, Settings, parse

ALONE = {"threads": 1, "workers": 1, "device": "cpu"}
Done = namedtuple("Done", "planner summary worker")


class Held(Stored):
    def get(self):
        """A copy, as the object store gives."""
        return copy.deepcopy(self.reference)

    def view(self):
        return self.reference

    @property
    def key(self):
        return id(self.reference)


class InProcessPool:
    def __init__(self, settings):
        self.settings, self.listener, self.worker = settings, EventStream(), None

    def count(self, role):
        return 1

    def nodes(self):
        return self.cluster().nodes

    def cluster(self):
        return private_cluster(self.settings)

    def assign(self, assignment):
        self.worker = Worker(assignment, torch.device("cpu"))

    def close(self):
        if self.worker:
            self.worker.reader.close()

    def wait(self, job):
        return asyncio.run(job)

    async def run(self, order):
        with torch.no_grad():
            self.worker.begin_task(0, None)
            receipt, payloads = order.task(self.worker, *order.arguments)
            held = tuple(Held(copy.deepcopy(payload), 0, "") for payload in payloads)
        assert len(held) == order.payloads
        return Result(receipt, held, Usage(0, 0, 0, 0), 0)


@contextmanager
def job_done(model, out, **settings):
    """Gives the job and its summary, and the worker, which can take further tasks."""
    chosen = parse(Settings, ALONE | settings)
    pool = InProcessPool(chosen)
    job = Job(Request.checked(model, out, chosen), pool.listener, time.monotonic())
    with closing(pool):
        summary = job.run(pool)
        yield Done(job.planner, summary, pool.worker)


def evaluate(model, checkpoint, **settings):
    chosen = parse(EvalSettings, ALONE | settings)
    pool, sources = InProcessPool(chosen), (Source.open(one, download=False) for one in (model, checkpoint))
    with closing(pool):
        return evaluation.evaluate(*sources, chosen, pool)


def quantize(model, out, **settings):
    with job_done(model, out, **settings) as done:
        return done
