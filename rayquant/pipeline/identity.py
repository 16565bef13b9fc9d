"""Which job a folder belongs to. Only that job may write there, or resume from it."""

from fnmatch import fnmatch
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from rayquant.errors import RayquantError
from rayquant.formats.tensor_files import read_json
from rayquant.pipeline import lease
from rayquant.settings import ResultSettings
from rayquant.storage import PARTIAL_SUFFIX, Folder

JOB_FILE = "rayquant.json"
FORMAT_VERSION = 1
"""Of this file and of everything in the work directory."""


def check_version(content: dict[str, Any], file: Folder) -> None:
    """A file that does not say is of the first version."""
    if (version := content.get("format_version", 1)) not in range(1, FORMAT_VERSION + 1):
        raise RayquantError(
            f"{file} has format version {version}, and this rayquant reads only up to {FORMAT_VERSION}; "
            "upgrade rayquant, or give a new folder."
        )


class Identity(BaseModel):
    """It ends up in the output, which people upload, so it holds no path and no calibration text."""

    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]
    source: dict[str, str]
    data: dict[str, str] = {}
    """Digests of the token ids, by what they are for. Empty until the data has been read."""

    @classmethod
    def stored_in(cls, folder: Folder) -> Self | None:
        """None for a folder that is empty or absent. One that holds somebody else's files is refused."""
        if folder.is_file():
            raise RayquantError(f"{folder} is a file, not a folder.")
        if not folder.has(JOB_FILE):
            if others := [name for name in folder.names() if not _is_ours(name)]:
                raise RayquantError(f"{folder} holds other files, such as {others[0]}; give a new or empty folder.")
            return None
        content = read_json(folder, JOB_FILE)
        check_version(content, folder / JOB_FILE)
        try:
            return cls.model_validate(content)
        except ValidationError:
            raise RayquantError(f"{folder / JOB_FILE} is damaged.") from None

    def check_may_use(self, folder: Folder) -> None:
        stored = self.stored_in(folder)
        if stored and (changes := self._changes_since(stored)):
            raise RayquantError(
                f"{folder} belongs to another job: {', and '.join(changes)}; undo that or give a new folder."
            )

    def claim(self, folder: Folder) -> None:
        self.check_may_use(folder)
        if not folder.has(JOB_FILE):
            folder.write(JOB_FILE, self.model_dump_json(indent=2).encode())

    def _changes_since(self, stored: Self) -> list[str]:
        # A setting that is newer than the stored job had its default there.
        settings = ResultSettings().model_dump(mode="json") | stored.settings
        changes = [
            f"{name} was {_shown(before)} and is now {_shown(self.settings.get(name))}"
            for name, before in settings.items()
            if self.settings.get(name) != before
        ]
        if files := sorted({name for name, _ in self.source.items() ^ stored.source.items()}):
            changes.append(f"the source {'config' if files == ['config.json'] else 'weights'} changed ({files[-1]})")
        data = [f"the {use} data changed" for use, digest in self.data.items() if stored.data.get(use) != digest]
        return changes or data[:1]


def _is_ours(name: str) -> bool:
    """What a job leaves that is killed before it has claimed the folder."""
    return name.startswith(lease.PREFIX) or fnmatch(name, f"{JOB_FILE}.*{PARTIAL_SUFFIX}")


def _shown(value: Any) -> str:
    return "not set" if value is None else str(value)
