"""Experts in the layout that vLLM reads for gpt-oss: `w13_*` holds the rows of gate and up in turn, and `w2_*` is down.

Everything else in rayquant sees one linear for each projection.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rayquant.errors import RayquantError
from rayquant.formats.containers.safetensors import Entry
from rayquant.storage import Folder

LEAVES = ("weight_packed", "weight_scale", "bias")
FIRST = "w13"
LAST = "w2"
PROJECTIONS = {FIRST: ("gate_proj", "up_proj"), LAST: ("down_proj",)}
_KEY = re.compile(rf"(?P<expert>.+\.experts\.\d+)\.(?P<fused>{FIRST}|{LAST})_(?P<leaf>{'|'.join(LEAVES)})")


@dataclass(frozen=True, kw_only=True)
class _RowsInTurn(Folder):
    """A folder in which one tensor seems to hold its even rows first, and then its odd ones."""

    start: int
    rows: int
    row_bytes: int

    def read_into(self, name: str, offset: int, buffer: Any) -> None:
        stored = np.empty((self.rows // 2, 2, self.row_bytes), np.uint8)
        super().read_into(name, self.start, stored.reshape(-1))
        wanted = np.frombuffer(buffer, np.uint8)
        wanted[:] = stored.swapaxes(0, 1).reshape(-1)[offset - self.start :][: len(wanted)]


def unfused(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """With each fused tensor replaced by those of its projections."""
    found = {}
    for key, entry in entries.items():
        if not (match := _KEY.fullmatch(key)):
            found[key] = entry
            continue
        parts = _halves(key, entry) if match["fused"] == FIRST else [entry]
        for projection, part in zip(PROJECTIONS[match["fused"]], parts, strict=True):
            found[f"{match['expert']}.{projection}.{match['leaf']}"] = part
    return found


def _halves(key: str, entry: Entry) -> list[Entry]:
    rows = entry.shape[0] if entry.shape else 0
    if rows == 0 or rows % 2:
        raise RayquantError(f"{key} has {rows} rows, which cannot be those of a gate and an up projection.")
    folder = _RowsInTurn(
        entry.folder.path, entry.folder.service, start=entry.offset, rows=rows, row_bytes=entry.nbytes // rows
    )
    gate = Entry(folder, entry.file, entry.offset, entry.dtype, (rows // 2, *entry.shape[1:]))
    return [gate, replace(gate, offset=gate.offset + gate.nbytes)]
