"""A run's tasks as a timeline, in Chrome's trace format, which Perfetto opens."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from rayquant.errors import RayquantError, first_line
from rayquant.events import Event, Notice, TaskDone
from rayquant.pipeline.monitoring.event_stream import EventStream
from rayquant.storage import Folder

_MICROSECONDS = 10**6
# Of a trace without tasks, and of one with some.
_OUR_OPENINGS = (
    b'{"displayTimeUnit": "ms", "traceEvents": []}',
    b'{"displayTimeUnit": "ms", "traceEvents": [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": ',
)


@dataclass(frozen=True)
class TraceFile:
    folder: Folder
    name: str

    @classmethod
    def at(cls, location: str, model_folders: Iterable[Folder]) -> Self:
        """It names the nodes, so it is kept out of `model_folders`, whose files may be uploaded or removed."""
        file = Folder.at(location)
        if holder := next(filter(file.is_within, model_folders), None):
            raise RayquantError(
                f"The trace cannot go into {holder}; give a file outside the model's and job's folders."
            )
        parent, _, name = file.path.rpartition("/")
        folder = replace(file, path=parent)
        if location.endswith("/") or (file.has("") and not file.is_file()):
            raise RayquantError(f"The trace cannot go to {file}, which is not a file.")
        if parent and not folder.service and (folder.is_file() or not folder.has("")):
            raise RayquantError(f"The trace cannot go to {file}, since there is no folder {folder}.")
        trace = cls(folder, name)
        trace._check_may_replace()
        return trace

    def write(self, tasks: Sequence[TaskDone], began: float) -> None:
        content = {"displayTimeUnit": "ms", "traceEvents": list(_trace_events(tasks, began))}
        try:
            self._check_may_replace()
            self.folder.write(self.name, json.dumps(content).encode(), durable=False)
        except OSError as error:
            file = self.folder / self.name
            raise RayquantError(f"The trace {file} cannot be written ({first_line(error)}).") from None

    def _check_may_replace(self) -> None:
        if not self.folder.has(self.name):
            return
        with self.folder.open(self.name) as file:
            opening = file.read(max(map(len, _OUR_OPENINGS)))
        if opening and not opening.startswith(_OUR_OPENINGS):
            raise RayquantError(f"The trace would overwrite {self.folder / self.name}, which rayquant did not write.")


class TaskLog:
    def __init__(self) -> None:
        self.began = time.time()
        self.tasks: list[TaskDone] = []

    def __call__(self, event: Event) -> None:
        if isinstance(event, TaskDone):
            self.tasks.append(event)


@contextmanager
def tracing(file: TraceFile | None, events: EventStream) -> Iterator[None]:
    """The tasks are written however the run ends."""
    if not file:
        yield
        return
    log = TaskLog()
    # An empty one, so that a file that cannot be written is refused before the work.
    file.write(log.tasks, log.began)
    try:
        with events.subscribed(log):
            yield
    finally:
        try:
            file.write(log.tasks, log.began)
        except RayquantError as error:  # it must hide neither the job's result nor its failure
            events(Notice(str(error)))


def _trace_events(tasks: Sequence[TaskDone], began: float) -> Iterator[dict[str, Any]]:
    processes = {node: pid for pid, node in enumerate(sorted({task.node for task in tasks}), start=1)}
    # Perfetto takes a thread whose number is a process's for that process's main thread.
    threads = {track: tid for tid, track in enumerate(sorted(set(map(_track, tasks))), start=len(processes) + 1)}
    for node, pid in processes.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": node}}
    for (node, actor, is_storage), tid in threads.items():
        name = f"actor {actor}{' storage' if is_storage else ''}"
        yield {"ph": "M", "name": "thread_name", "pid": processes[node], "tid": tid, "args": {"name": name}}
    for task in tasks:
        yield {
            "ph": "X",
            "name": task.stage.name,
            "cat": task.role,
            "pid": processes[task.node],
            "tid": threads[_track(task)],
            "ts": round((task.started - began) * _MICROSECONDS),
            "dur": round(task.seconds * _MICROSECONDS),
            "args": {
                "layer": task.stage.layer,
                "read_bytes": task.read_bytes,
                "received_bytes": task.received_bytes,
                "peak_memory_bytes": task.peak_memory_bytes,
            },
        }


def _track(task: TaskDone) -> tuple[str, int, bool]:
    """Storage tasks run beside an actor's others, and slices on one track may not overlap."""
    return task.node, task.actor, task.role == "storage"
