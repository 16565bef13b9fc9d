"""Whether the disks have room for what a job writes to them."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rayquant.actors.ray_session import SPILL_DISK_LIMIT
from rayquant.storage import Folder
from rayquant.units import size_text


class DiskNeed(NamedTuple):
    folder: Folder
    size: int
    advice: str
    is_spill: bool = False
    """A spill folder is shared with others' files, and Ray does not fill its disk to the end."""


def disk_shortfalls(needs: Iterable[DiskNeed]) -> Iterator[str]:
    """A sentence for each disk that is too small. Folders on one disk share its room, and a bucket has no limit."""
    disks: dict[int, list[DiskNeed]] = {}
    for need in needs:
        if not need.folder.service:
            disks.setdefault(_nearest_existing(need.folder).stat().st_dev, []).append(need)
    for sharing in disks.values():
        room = _room(sharing)
        if sum(need.size for need in sharing) > room:
            wants = ", and ".join(f"{need.folder} needs {size_text(need.size)}" for need in sharing)
            advice = "".join(f", or {need.advice}" for need in sharing if need.advice)
            yield f"{wants}, on a disk that has room for {size_text(room)}; free some{advice}."


def _room(sharing: list[DiskNeed]) -> int:
    room = sharing[0].folder.free_bytes() or 0
    if any(need.is_spill for need in sharing):
        room -= int((1 - SPILL_DISK_LIMIT) * shutil.disk_usage(_nearest_existing(sharing[0].folder)).total)
    # What an earlier run left there is part of the need.
    own_folders = [need.folder for need in sharing if not need.is_spill]
    written = {info.path: info.size or 0 for folder in own_folders for info in folder.listing(recursive=True)}
    return max(0, room + sum(written.values()))


def _nearest_existing(folder: Folder) -> Path:
    return next(path for path in (Path(folder.path), *Path(folder.path).parents) if path.exists())
