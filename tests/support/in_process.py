"""Jobs on the local executor, with their planner and their worker left for a test to look at."""

import time
from collections import namedtuple
from contextlib import contextmanager

from rayquant.pipeline.local import evaluate_locally, local_executor
from rayquant.pipeline.monitoring.event_stream import EventStream
from rayquant.pipeline.quantize import Job
from rayquant.pipeline.request import Request
from rayquant.settings import Settings, parse

ALONE = {"threads": 1, "workers": 1, "device": "cpu"}
Done = namedtuple("Done", "planner summary executor")


@contextmanager
def job_done(model, out, **settings):
    """Gives the job's planner and summary, and the executor, which can take further tasks."""
    chosen = parse(Settings, ALONE | settings)
    events = EventStream()
    job = Job(Request.checked(model, out, chosen), events, time.monotonic())
    with local_executor(chosen, events) as executor:
        summary = job.run(executor)
        yield Done(job.planner, summary, executor)


def quantize(model, out, **settings):
    with job_done(model, out, **settings) as done:
        return done


def evaluate(model, checkpoint, **settings):
    return evaluate_locally(model, checkpoint, **ALONE | settings)
