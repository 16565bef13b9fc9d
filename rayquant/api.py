"""The Python API. Heavy imports wait until the actors have been asked for, so that both sides import at once."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rayquant.errors import RayquantError, first_line
from rayquant.events import Evaluation, Event, Listener, Notice, Stage, Summary
from rayquant.settings import EvalSettings, Settings, parse

PathLike = str | os.PathLike[str]


def _ignore(event: Event) -> None:
    pass


def quantize(
    model: PathLike, out: PathLike, *, config: PathLike | None = None, on_event: Listener = _ignore, **settings: Any
) -> Summary:
    """Quantize `model`, a folder or hub id, into the folder `out`. The same call again resumes.

    `settings` are the fields of `rayquant.settings.Settings`, and override those of the recipe file `config`.
    `on_event` is told of progress, from any thread. Raises `RayquantError`.
    """
    from rayquant.actors.pool import open_pool
    from rayquant.pipeline.request import Request

    started = time.monotonic()
    with _system_errors_explained():
        request = Request.checked(model, out, parse(Settings, settings, config))
        if request.is_finished:
            from rayquant.pipeline.job import Job

            summary = Job(request, on_event, started).conclude()
            on_event(Notice(f"{request.out} already holds the result of this job."))
            return summary
        on_event(Stage("starting"))
        earlier = request.work.earlier_execution()
        with open_pool(request.settings, earlier.threads if earlier else None) as pool:
            from rayquant.pipeline.job import Job

            return Job(request, on_event, started).run(pool)


def evaluate(model: PathLike, checkpoint: PathLike, *, on_event: Listener = _ignore, **settings: Any) -> Evaluation:
    """Score `checkpoint` against its source `model` on the file `text`.

    `settings` are the fields of `rayquant.settings.EvalSettings`. Raises `RayquantError`.
    """
    from rayquant.actors.pool import open_pool
    from rayquant.calibration.rows import check_file
    from rayquant.pipeline.source import Source

    with _system_errors_explained():
        chosen = parse(EvalSettings, settings)
        check_file(Path(chosen.text))
        source, candidate = Source.open(model), Source.open(checkpoint)
        on_event(Stage("starting"))
        with open_pool(chosen) as pool:
            from rayquant.pipeline import evaluation

            return evaluation.evaluate(source, candidate, chosen, pool, on_event)


@contextmanager
def _system_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RayquantError(f"{first_line(error)}.") from error
