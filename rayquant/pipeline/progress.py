"""A job's progress: kept in OUT as it runs, and read from there by `status`."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pydantic import TypeAdapter, ValidationError

from rayquant.actors.messages import layer_folder
from rayquant.errors import RayquantError
from rayquant.events import Event, LayerDone, Started, Status, TaskDone
from rayquant.formats.tensor_files import read_json
from rayquant.pipeline.identity import Identity
from rayquant.pipeline.lease import live_holder
from rayquant.pipeline.report import read_report
from rayquant.pipeline.work_directory import DEFAULT_NAME
from rayquant.storage import Folder

PROGRESS_FILE = "rayquant-progress.json"


class Progress:
    """Hears a job's events. `layer_weights` holds the number of weights to quantize in each layer."""

    def __init__(self, out: Folder, method: str, layer_weights: Sequence[int], is_pipelined: bool) -> None:
        self.out, self.layer_weights, self.is_pipelined = out, layer_weights, is_pipelined
        self.status = Status("running", method, len(layer_weights), 0)
        self._busy: Counter[int] = Counter()
        self._actors: set[int] = set()
        self._first, self._began, self._pace = 0, time.monotonic(), 0.0

    def __call__(self, event: Event) -> None:
        match event:
            case Started(_, first_layer):
                self._first, self._began = first_layer, time.monotonic()
                self._write(committed_layers=first_layer)
            case TaskDone(stage, role) if stage.layer is not None and role != "storage":
                self._busy[stage.layer] += event.seconds  # type: ignore[assignment]
                self._actors.add(event.actor)
            case LayerDone(layer, _, check):
                # Seconds on the clock for each second of an actor's. A pipeline is at its best only once it is full.
                busy = sum(self._busy[index] for index in range(self._first, layer + 1))
                elapsed = (time.monotonic() - self._began) / max(sum(self._busy.values()), 1e-9)
                self._pace = min(elapsed, 1 / max(1, len(self._actors))) if self.is_pipelined and busy else elapsed
                self._write(
                    committed_layers=layer + 1, check=check, seconds_left=self.seconds_for(layer + 1, layer + 1)
                )

    def seconds_for(self, first: int, committed: int) -> float:
        """An estimate for the layers from `first` on, each from those of this run that are nearest to it in size."""
        sizes, seen = self.layer_weights, range(self._first, committed)
        total = 0.0
        for size, count in Counter(sizes[first:]).items():
            nearest = min((sizes[layer] for layer in seen), key=lambda other: abs(other - size))
            alike = [self._busy[layer] for layer in seen if sizes[layer] == nearest]
            total += count * sum(alike) / len(alike) * (size / nearest if nearest else 1)
        return total * self._pace

    def stop(self, error: BaseException | None) -> None:
        failed = isinstance(error, Exception)
        self._write(state="failed" if failed else "stopped", message=str(error) if failed else "")

    def _write(self, **changes: object) -> None:
        self.status = replace(self.status, **changes)  # type: ignore[arg-type]
        self.out.write(PROGRESS_FILE, TypeAdapter(Status).dump_json(self.status), durable=False)


def read_status(out: Folder) -> Status:
    if not out.has("rayquant.json") or not (identity := Identity.stored_in(out)):
        raise RayquantError(f"{out} holds no rayquant job.")
    method = identity.settings["method"]
    if out.has("config.json"):
        config, report = read_json(out, "config.json"), read_report(out)
        text = config.get("text_config") or config
        layers = text.get("num_hidden_layers") or 1 + max((record.layer for record in report.records), default=-1)
        return Status(
            "finished", method, layers, layers, check=next(reversed(report.checks), None), scores=report.scores
        )
    try:
        status = TypeAdapter(Status).validate_json(out.read(PROGRESS_FILE))
    except (FileNotFoundError, ValidationError):
        work = out / DEFAULT_NAME
        layers = len(read_json(work, "plan.json")["layers"]) if work.has("plan.json") else 0
        committed = sum(work.has(f"{layer_folder(layer)}/manifest.json") for layer in range(layers))
        status = Status("stopped", method, layers, committed)
    if holder := live_holder(out):
        return replace(status, state="running", message=f"process {holder.pid} on {holder.host}")
    return replace(status, state="stopped") if status.state == "running" else status
