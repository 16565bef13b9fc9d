"""A request to quantize, checked as far as is possible before Ray starts and torch is imported."""

import os
from dataclasses import dataclass

from rayquant.actors.startup import is_shared
from rayquant.calibration.sources import check_sources
from rayquant.errors import RayquantError
from rayquant.pipeline.monitoring.trace import TraceFile
from rayquant.pipeline.output.record import is_finished
from rayquant.pipeline.source import Source
from rayquant.pipeline.source.locating import is_hub_id
from rayquant.pipeline.state.file_names import JOB_FILE, RECORD_FILE, REPORT_FILE
from rayquant.pipeline.state.job_identity import Identity
from rayquant.pipeline.state.work_directory import DEFAULT_NAME, WorkDirectory
from rayquant.settings import ClusterSettings, ResultSettings, Settings
from rayquant.storage import Folder


def check_data(settings: Settings) -> None:
    check_sources((*settings.calibration, *settings.eval_text))


def folders_for(
    model: str | os.PathLike[str], out: str | os.PathLike[str], settings: Settings
) -> tuple[Folder, Folder]:
    """The output's folder and the work directory, each of which is empty or a job's."""
    destination = Folder.at(out)
    work = Folder.at(settings.work_dir) if settings.work_dir else destination / DEFAULT_NAME
    if destination == Folder.at(model):
        raise RayquantError(f"{destination} is the source model's folder; give a new one for the output.")
    if destination.is_within(work):
        raise RayquantError(f"The work directory {work} is emptied at the end, so it cannot hold the output.")
    for folder, role in ((work, "the work directory"), (destination, "the output's folder")):
        if settings.spill_dir and not is_shared(settings) and Folder.at(settings.spill_dir).is_within(folder):
            raise RayquantError(f"Ray cannot spill into {role}, {folder}; give a spill_dir beside it.")
    for folder in _folders_in_use(destination, work):
        Identity.stored_in(folder)
    if work.has(JOB_FILE) and (work.has(RECORD_FILE) or work.has(REPORT_FILE)):
        raise RayquantError(f"{work} holds a job's output, so it cannot be the work directory.")
    return destination, work


def _folders_in_use(out: Folder, work: Folder) -> tuple[Folder, ...]:
    """Once a job is finished, its work directory may hold anything, such as the next job's work."""
    return (out,) if out.has(JOB_FILE) and is_finished(out) else (out, work)


def stored_identity(*folders: Folder | None) -> Identity | None:
    return next(filter(None, (Identity.stored_in(folder) for folder in folders if folder)), None)


def revision_for(model: str | os.PathLike[str], settings: Settings, stored: Identity | None) -> str | None:
    """A job stays at the commit that it began with, unless another revision is asked for."""
    if stored and stored.hub_commit and is_hub_id(model) and settings.revision in (None, stored.revision):
        return stored.hub_commit
    return settings.revision


def downloads(settings: ClusterSettings) -> bool:
    """Whether a hub model is fetched to this machine's cache, which other nodes may not see."""
    return not is_shared(settings) if settings.download is None else settings.download


def hub_id(model: str | os.PathLike[str], source: Source) -> str | None:
    """What `source` was opened by, unless that was a folder or a URI."""
    return None if source.folder == Folder.at(model) else str(model)


@dataclass(frozen=True)
class Request:
    settings: Settings
    source: Source
    out: Folder
    work: WorkDirectory
    identity: Identity
    stored: Identity | None
    """As the job's first run wrote it."""
    hub_id: str | None
    trace: TraceFile | None

    @classmethod
    def checked(cls, model: str | os.PathLike[str], out: str | os.PathLike[str], settings: Settings) -> "Request":
        check_data(settings)
        destination, work = folders_for(model, out, settings)
        trace = TraceFile.at(settings.trace, (Folder.at(model), destination, work)) if settings.trace else None
        stored = stored_identity(destination, work)
        revision = revision_for(model, settings, stored)
        source = Source.open(model, downloads(settings), settings.trust_remote_code, revision)
        identity = Identity(
            settings=settings.model_dump(mode="json", include=set(ResultSettings.model_fields)),
            source=source.fingerprints,
            source_samples=source.files.content_samples(),
            revision=settings.revision,
        )
        in_use = _folders_in_use(destination, work)
        for folder in in_use:
            identity.check_may_use(folder)
        directory = WorkDirectory(work, source.files.check_unchanged)
        if work in in_use:
            directory.check_versions()
        if stored and "engine" not in stored.settings:
            # A job from before this setting provided for no engine, and must keep the modules that it began with.
            settings = settings.model_copy(update={"engine": ("rayquant",)})
        return cls(settings, source, destination, directory, identity, stored, hub_id(model, source), trace)

    @property
    def is_finished(self) -> bool:
        return self.out.has(JOB_FILE) and is_finished(self.out)
