"""The file in OUT that says how far a running job is."""

from dataclasses import replace

from pydantic import TypeAdapter, ValidationError

from rayquant.events import Event, LayerDone, Started, Status
from rayquant.pipeline.state.file_names import PROGRESS_FILE
from rayquant.storage import Folder


class ProgressFile:
    def __init__(self, out: Folder, method: str, layers: int) -> None:
        self._out = out
        self._status = Status("running", method, layers, committed_layers=0)

    def __call__(self, event: Event) -> None:
        match event:
            case Started(_, first_layer):
                self._write(replace(self._status, committed_layers=first_layer))
            case LayerDone(layer, _, check, seconds_left):
                self._write(replace(self._status, committed_layers=layer + 1, check=check, seconds_left=seconds_left))

    def stop(self, error: BaseException | None) -> None:
        """An interruption is no failure."""
        if isinstance(error, Exception):
            self._write(replace(self._status, state="failed", message=str(error)))
        else:
            self._write(replace(self._status, state="stopped"))

    def _write(self, status: Status) -> None:
        self._status = status
        self._out.write(PROGRESS_FILE, TypeAdapter(Status).dump_json(status), durable=False)


def read_progress(out: Folder) -> Status | None:
    try:
        return TypeAdapter(Status).validate_json(out.read(PROGRESS_FILE))
    except (FileNotFoundError, ValidationError):
        return None
