"""Copies from the host to a device, staged in pinned chunks so that the next is made while the last one travels."""

import threading
from collections import deque

import torch
from torch import Tensor

_CHUNK_BYTES = 1 << 25
# Or else a busy device would have all that is sent to it pinned at once.
_CHUNKS_IN_FLIGHT = 8


class _InFlight(threading.local):
    def __init__(self) -> None:
        self.chunks: deque[torch.cuda.Event] = deque()


_in_flight = _InFlight()


def copy_bytes(source: Tensor, out: Tensor) -> None:
    """From flat bytes on the host, which are free on return."""
    if out.is_cpu:
        out.copy_(source)
        return
    for here, there in zip(source.split(_CHUNK_BYTES), out.split(_CHUNK_BYTES), strict=True):
        _send(_pinned_like(there).copy_(here), there)


def copy_rows(source: Tensor, rows: Tensor, out: Tensor) -> None:
    """`out[:] = source[rows]`, where `rows` is on the host, and `source` there or on the device of `out`."""
    if source.device == out.device:
        torch.index_select(source, 0, rows.to(out.device, non_blocking=True), out=out)
        return
    step = max(1, _CHUNK_BYTES // (source.shape[1] * source.itemsize))
    for some, there in zip(rows.split(step), out.split(step), strict=True):
        _send(torch.index_select(source, 0, some, out=_pinned_like(there)), there)


def _pinned_like(tensor: Tensor) -> Tensor:
    if len(_in_flight.chunks) == _CHUNKS_IN_FLIGHT:
        _in_flight.chunks.popleft().synchronize()
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)


def _send(chunk: Tensor, out: Tensor) -> None:
    """The copy is queued on the stream that will use it, and torch keeps a pinned buffer until its copy is done."""
    out.copy_(chunk, non_blocking=True)
    _in_flight.chunks.append(torch.cuda.current_stream(out.device).record_event())
