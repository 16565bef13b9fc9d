"""The Python API. Heavy imports wait until the actors have been asked for, so that both sides import at once."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from rayquant.errors import RayquantError, first_line
from rayquant.events import Evaluation, Event, Exported, Forecast, Listener, Notice, Stage, Status, Summary, Verified
from rayquant.settings import EvalSettings, ExportSettings, GenerateSettings, LoadSettings, Settings, parse

if TYPE_CHECKING:
    from torch import Tensor, nn

PathLike = str | os.PathLike[str]


def _ignore(event: Event | str) -> None:
    pass


def quantize(
    model: PathLike, out: PathLike, *, config: PathLike | None = None, on_event: Listener = _ignore, **settings: Any
) -> Summary:
    """Quantize `model`, a folder, URI or hub id, into `out`. The same call again resumes.

    `settings` are the fields of `rayquant.settings.Settings`, and override those of `config`, a recipe's file
    or name. `on_event` is told of progress, from any thread. Raises `RayquantError`.
    """
    from rayquant.actors.pool import open_pool
    from rayquant.pipeline.monitoring.trace import tracing
    from rayquant.pipeline.request import Request

    started = time.monotonic()
    with _system_errors_explained():
        request = Request.checked(model, out, parse(Settings, settings, config))
        if request.is_finished:
            from rayquant.pipeline.quantize import Job

            summary = Job(request, on_event, started).recall()
            on_event(Notice(f"{request.out} already holds the result of this job."))
            return summary
        with tracing(request.trace, on_event) as listener:
            listener(Stage("starting"))
            earlier = request.work.earlier_execution()
            with open_pool(request.settings, listener, earlier.threads if earlier else None) as pool:
                from rayquant.pipeline.quantize import Job

                return Job(request, listener, started).run(pool)


def plan(model: PathLike, out: PathLike | None = None, *, config: PathLike | None = None, **settings: Any) -> Forecast:
    """What `quantize` would do and need, from the config and the headers alone. Nothing is written."""
    from rayquant.actors.pool import open_pool
    from rayquant.actors.startup import is_shared
    from rayquant.pipeline.request import check_data, folders_for, revision_for, stored_identity
    from rayquant.pipeline.source import Source

    with _system_errors_explained(), ExitStack() as stack:
        chosen = parse(Settings, settings, config)
        check_data(chosen)
        folders = folders_for(model, out, chosen) if out else (None, None)
        revision = revision_for(model, chosen, stored_identity(*folders))
        source = Source.open(model, download=False, trusted=chosen.trust_remote_code, revision=revision)
        pool = stack.enter_context(open_pool(chosen, _ignore)) if is_shared(chosen) else None
        from rayquant.actors.device import private_cluster
        from rayquant.pipeline.planning.forecast import forecast
        from rayquant.pipeline.planning.planner import Planner

        return forecast(Planner(chosen, source), pool.cluster() if pool else private_cluster(chosen), *folders)


def status(out: PathLike) -> Status:
    """The progress of the job that writes `out`, from any machine that can read it."""
    from rayquant.pipeline.monitoring.progress import read_status
    from rayquant.storage import Folder

    with _system_errors_explained():
        return read_status(Folder.at(out))


def verify(out: PathLike) -> Verified:
    """Check every file of `out`, a folder, URI or hub id, against its hash. Raises `RayquantError` if one differs."""
    from rayquant.pipeline.output import verification
    from rayquant.pipeline.source.locating import locate

    with _system_errors_explained():
        return verification.verify(locate(out, download=False).folder)


def evaluate(model: PathLike, checkpoint: PathLike, *, on_event: Listener = _ignore, **settings: Any) -> Evaluation:
    """Score `checkpoint` against its source `model` on the file `text`.

    `settings` are the fields of `rayquant.settings.EvalSettings`. Raises `RayquantError`.
    """
    from rayquant.actors.pool import open_pool
    from rayquant.calibration.sources import check_sources
    from rayquant.pipeline.monitoring.eta import TimeLeft
    from rayquant.pipeline.request import downloads
    from rayquant.pipeline.source import Source

    with _system_errors_explained():
        chosen = parse(EvalSettings, settings)
        check_sources(chosen.text)
        source = Source.open(model, downloads(chosen), chosen.trust_remote_code, chosen.revision)
        candidate = Source.open(checkpoint, downloads(chosen), chosen.trust_remote_code)
        on_event(Stage("starting"))
        with open_pool(chosen, TimeLeft(on_event, is_pipelined=True)) as pool:
            from rayquant.pipeline import evaluation

            with source.files.unchanged(), candidate.files.unchanged():
                result = evaluation.evaluate(source, candidate, chosen, pool)
        for one in (source, candidate):
            one.files.check_unchanged()
        return result


def export(checkpoint: PathLike, out: PathLike, **settings: Any) -> Exported:
    """Write the codes of `checkpoint` to `out` in another `format`, if no weight changes by that, or decode them.

    `settings` are the fields of `rayquant.settings.ExportSettings`. Raises `RayquantError`.
    """
    from rayquant.pipeline.request import hub_id
    from rayquant.pipeline.source import Source
    from rayquant.storage import Folder

    with _system_errors_explained():
        chosen = parse(ExportSettings, settings)
        source = Source.open(checkpoint, download=False, trusted=chosen.trust_remote_code, revision=chosen.revision)
        from rayquant.pipeline.output import export as exporting

        return exporting.export(source, Folder.at(out), chosen, hub_id(checkpoint, source))


def load(checkpoint: PathLike, **settings: Any) -> Any:
    """A transformers model whose linears and experts stay packed.

    `settings` are the fields of `rayquant.settings.LoadSettings`. Raises `RayquantError`.
    """
    from rayquant.pipeline.source import Source

    with _system_errors_explained():
        chosen = parse(LoadSettings, settings)
        source = Source.open(checkpoint, download=True, trusted=chosen.trust_remote_code, revision=chosen.revision)
        from rayquant.pipeline import inference

        return inference.load(source, chosen)


def generate(checkpoint: PathLike, prompt: str, *, on_text: Callable[[str], object] = _ignore, **settings: Any) -> str:
    """What the packed model writes after `prompt`. `on_text` gets it piece by piece.

    `settings` are the fields of `rayquant.settings.GenerateSettings`. Raises `RayquantError`.
    """
    from rayquant.pipeline.source import Source

    pieces = []

    def write(text: str) -> None:
        pieces.append(text)
        on_text(text)

    with _system_errors_explained():
        chosen = parse(GenerateSettings, settings)
        source = Source.open(checkpoint, download=True, trusted=chosen.trust_remote_code, revision=chosen.revision)
        from rayquant.pipeline import inference

        inference.generate(source, prompt, chosen, write)
    return "".join(pieces)


def project_rows(linear: "nn.Module", inputs: "Tensor", start: int, stop: int) -> "Tensor":
    """`linear(inputs)[..., start:stop]`, without unpacking or copying the other rows.

    `linear` is a `torch.nn.Linear`, one of a model from `load`, or optimum-quanto's with int2 or int4 weights.
    """
    from rayquant.runtime import rows

    return rows.project_rows(linear, inputs, start, stop)


@contextmanager
def _system_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RayquantError(f"{first_line(error)}.") from error
