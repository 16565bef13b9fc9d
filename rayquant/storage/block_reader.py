"""Many small reads of remote files as a few large ones, in memory."""

import mmap
from functools import lru_cache

from rayquant.errors import RayquantError
from rayquant.storage.folder import Folder

_BLOCK_BYTES = 32 << 20
_BLOCKS_KEPT = 16


class BlockReader:
    """For files that never change and are read nearly in order, by one process. A node's actors share a `NodeCache`."""

    def __init__(self) -> None:
        self._block = lru_cache(_BLOCKS_KEPT)(_read_block)

    def read_into(self, folder: Folder, name: str, offset: int, buffer: bytearray) -> None:
        if not folder.service:
            folder.read_into(name, offset, buffer)
            return
        filled = 0
        while filled < len(buffer):
            number, start = divmod(offset + filled, _BLOCK_BYTES)
            piece = self._block(folder, name, number)[start : start + len(buffer) - filled]
            if not piece:
                raise RayquantError(f"{folder / name} is truncated.")
            buffer[filled : filled + len(piece)] = piece
            filled += len(piece)


def _read_block(folder: Folder, name: str, number: int) -> memoryview:
    # Unlike a bytearray, a mapping takes no memory for the part that a short file leaves unfilled.
    block = memoryview(mmap.mmap(-1, _BLOCK_BYTES))
    return block[: folder.read_up_to(name, number * _BLOCK_BYTES, block)]
