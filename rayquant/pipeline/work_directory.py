"""A job's durable state. Actors write parts under names of their own, and the driver alone writes manifests.

plan.json
samples.json                      calibration rows that the model wrote itself
layer-0007/manifest.json          the layer is committed once this exists
layer-0007/<part>-<hash>.safetensors
activations-0008/manifest.json    what layer 8 follows on from
"""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from rayquant.actors.messages import Solved, layer_folder
from rayquant.events import LayerCheck, LinearRecord, Scores
from rayquant.formats.tensor_files import Part
from rayquant.pipeline.identity import JOB_FILE
from rayquant.plan import Execution, Plan
from rayquant.storage import Folder

DEFAULT_NAME = ".rayquant-work"
_PLAN_FILE, _SAMPLES_FILE, _MANIFEST = "plan.json", "samples.json", "manifest.json"
_OUR_NAMES = re.compile(r"(layer|activations)-\d+|(plan|samples)\.json|\w+\.json\.\w+\.partial")
_SAVES_KEPT = 2
Content = TypeVar("Content")


@dataclass(frozen=True)
class Commit:
    parts: tuple[Part, ...]
    """Where two hold the same key, the later has it."""
    records: tuple[LinearRecord, ...]
    check: LayerCheck | None = None
    scores: Scores | None = None
    """Of the check rows, with the last layer."""

    @classmethod
    def of(cls, solved: Sequence[Solved]) -> "Commit":
        return cls(tuple(one.part for one in solved), tuple(record for one in solved for record in one.records))


@dataclass(frozen=True)
class Save:
    next_layer: int
    calibration: dict[str, tuple[Part, ...]]
    """For each stream, a part for each shard."""
    checks: dict[str, tuple[Part, ...]]


@dataclass(frozen=True)
class _StoredPlan:
    execution: Execution


class WorkDirectory:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def earlier_execution(self) -> Execution | None:
        plan = self._read(_PLAN_FILE, _StoredPlan)
        return plan.execution if plan else None

    def store_plan(self, plan: Plan) -> None:
        self.folder.write(_PLAN_FILE, TypeAdapter(Plan).dump_json(plan))

    def commit(self, layer: int, commit: Commit) -> None:
        self._write_manifest(layer_folder(layer), TypeAdapter(Commit).dump_json(commit))

    def recover(self, layers: int) -> tuple[list[Commit], bool]:
        """The layers up to the first that is not soundly committed, and whether that one is damaged.

        Everything later followed from that layer, and is removed.
        """
        commits: list[Commit] = []
        while (commit := self._read(f"{layer_folder(len(commits))}/{_MANIFEST}", Commit)) and self._sound(commit.parts):
            commits.append(commit)
        damaged = self.folder.has(f"{layer_folder(len(commits))}/{_MANIFEST}")
        self.drop_saves(after=len(commits))
        for layer in reversed(range(len(commits), layers)):
            self.folder.remove(layer_folder(layer))
        return commits, damaged

    def commit_save(self, save: Save) -> None:
        self._write_manifest(save_folder(save.next_layer), TypeAdapter(Save).dump_json(save))
        for name in self._save_folders()[:-_SAVES_KEPT]:
            self.folder.remove(name)

    def latest_save(self) -> Save | None:
        for name in reversed(self._save_folders()):
            save = self._read(f"{name}/{_MANIFEST}", Save)
            if save and self._sound(
                [part for parts in (*save.calibration.values(), *save.checks.values()) for part in parts]
            ):
                return save
            self.folder.remove(name)
        return None

    def drop_saves(self, after: int = -1) -> None:
        for name in self._save_folders():
            if int(name.rpartition("-")[2]) > after:
                self.folder.remove(name)

    def samples(self) -> list[list[int]] | None:
        return self._read(_SAMPLES_FILE, list[list[int]])

    def store_samples(self, rows: list[list[int]]) -> None:
        self.folder.write(_SAMPLES_FILE, json.dumps(rows).encode())

    def clear(self) -> None:
        """Remove what jobs write here, and the folder if that was all."""
        for name in filter(_OUR_NAMES.fullmatch, self.folder.names()):
            self.folder.remove(name)
        # Last, so that a run which is killed before this point can still tell that the folder is its own.
        self.folder.remove(JOB_FILE)
        if not self.folder.names():
            self.folder.remove()

    def _save_folders(self) -> list[str]:
        return [name for name in self.folder.names() if re.fullmatch(r"activations-\d+", name)]

    def _write_manifest(self, folder: str, content: bytes) -> None:
        # Not flushed: after a power cut, a torn manifest or a wrong hash only costs redoing that work.
        self.folder.write(f"{folder}/{_MANIFEST}", content, durable=False)

    def _read(self, name: str, kind: type[Content]) -> Content | None:
        try:
            return TypeAdapter(kind).validate_json(self.folder.read(name))
        except (FileNotFoundError, ValidationError):
            return None

    def _sound(self, parts: Sequence[Part]) -> bool:
        with ThreadPoolExecutor() as threads:
            return all(threads.map(lambda part: part.is_intact(self.folder), parts))


def save_folder(next_layer: int) -> str:
    return f"activations-{next_layer:04d}"
