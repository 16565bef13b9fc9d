"""The version of all that rayquant stores: a job's identity, its work directory, and an output's record.

Version 2 added the record of an output's files, a CRC for each tensor of a part, and samples of the source's bytes.
"""

from typing import Any

from rayquant.errors import RayquantError
from rayquant.storage import Folder

FORMAT_VERSION = 2


def check_version(content: dict[str, Any], file: Folder) -> None:
    """A file that does not say is of the first version."""
    if (version := content.get("format_version", 1)) not in range(1, FORMAT_VERSION + 1):
        raise RayquantError(
            f"{file} has format version {version}, and this rayquant reads only up to {FORMAT_VERSION}; "
            "upgrade rayquant, or give a new folder."
        )
