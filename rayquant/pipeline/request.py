"""A request to quantize, checked as far as is possible before Ray starts and torch is imported."""

import os
from dataclasses import dataclass

from rayquant.actors.startup import is_shared
from rayquant.calibration.sources import check_sources
from rayquant.errors import RayquantError
from rayquant.pipeline.identity import JOB_FILE, Identity
from rayquant.pipeline.source import Source
from rayquant.pipeline.trace import TraceFile
from rayquant.pipeline.work_directory import DEFAULT_NAME, WorkDirectory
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
        raise RayquantError(f"The work directory {work} is removed at the end, so it cannot hold the output.")
    for folder in (destination, work):
        Identity.stored_in(folder)
    return destination, work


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
        source = Source.open(model, downloads(settings), settings.trust_remote_code)
        identity = Identity(
            settings=settings.model_dump(mode="json", include=set(ResultSettings.model_fields)),
            source=source.fingerprints,
        )
        for folder in (destination, work):
            identity.check_may_use(folder)
        (directory := WorkDirectory(work)).check_versions()
        stored = Identity.stored_in(destination) or Identity.stored_in(work)
        if stored and "engine" not in stored.settings:
            # A job from before this setting provided for no engine, and must keep the modules that it began with.
            settings = settings.model_copy(update={"engine": ("rayquant",)})
        return cls(settings, source, destination, directory, identity, stored, hub_id(model, source), trace)

    @property
    def is_finished(self) -> bool:
        return self.out.has(JOB_FILE) and self.out.has("config.json")
