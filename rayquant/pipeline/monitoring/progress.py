"""A job's progress: kept in OUT as it runs, and read from there by `status`."""

from dataclasses import replace

from pydantic import TypeAdapter, ValidationError

from rayquant.errors import RayquantError
from rayquant.events import Event, LayerDone, Started, Status
from rayquant.formats.json_files import read_json
from rayquant.pipeline.output.record import is_finished
from rayquant.pipeline.output.report import read_report
from rayquant.pipeline.output.verification import DamagedOutput, verify
from rayquant.pipeline.state.file_names import JOB_FILE, PROGRESS_FILE
from rayquant.pipeline.state.job_identity import Identity
from rayquant.pipeline.state.lease import live_holder
from rayquant.pipeline.state.work_directory import DEFAULT_NAME, WorkDirectory
from rayquant.storage import Folder


class Progress:
    """Hears a job's events."""

    def __init__(self, out: Folder, method: str, layers: int) -> None:
        self.out, self.status = out, Status("running", method, layers, 0)

    def __call__(self, event: Event) -> None:
        match event:
            case Started(_, first_layer):
                self._write(committed_layers=first_layer)
            case LayerDone(layer, _, check, seconds_left):
                self._write(committed_layers=layer + 1, check=check, seconds_left=seconds_left)

    def stop(self, error: BaseException | None) -> None:
        failed = isinstance(error, Exception)
        self._write(state="failed" if failed else "stopped", message=str(error) if failed else "")

    def _write(self, **changes: object) -> None:
        self.status = replace(self.status, **changes)  # type: ignore[arg-type]
        self.out.write(PROGRESS_FILE, TypeAdapter(Status).dump_json(self.status), durable=False)


def read_status(out: Folder) -> Status:
    if not out.has(JOB_FILE) or not (identity := Identity.stored_in(out)):
        raise RayquantError(f"{out} holds no rayquant job.")
    method = identity.settings["method"]
    if is_finished(out):
        return _finished_status(out, method)
    try:
        status = TypeAdapter(Status).validate_json(out.read(PROGRESS_FILE))
    except (FileNotFoundError, ValidationError):
        work = WorkDirectory(out / DEFAULT_NAME)
        status = Status("stopped", method, work.planned_layers(), len(work.commits()))
    if holder := live_holder(out):
        return replace(status, state="running", message=f"process {holder.pid} on {holder.host}")
    return replace(status, state="stopped") if status.state == "running" else status


def _finished_status(out: Folder, method: str) -> Status:
    try:
        verify(out, quick=True, with_card=False)
    except DamagedOutput as error:
        return Status("failed", method, 0, 0, message=str(error))
    config = read_json(out, "config.json")
    report = read_report(out)
    text = config.get("text_config") or config
    layers = text.get("num_hidden_layers") or 1 + max((record.layer for record in report.records), default=-1)
    return Status("finished", method, layers, layers, check=next(reversed(report.checks), None), scores=report.scores)
