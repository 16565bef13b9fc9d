"""Copies between the host and an accelerator, through pinned memory, and beside the device's other work."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

# The next chunk is staged while the last one travels.
_CHUNK_BYTES = 1 << 26
# Or else a busy device would have all that is sent to it pinned at once.
_CHUNKS_IN_FLIGHT = 16


class _InFlight(threading.local):
    def __init__(self) -> None:
        self.events: deque[Any] = deque()


_in_flight = _InFlight()


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous, and with one wait for them all. Those that are on the host already may not be copies."""
    copies = [one.detach().contiguous() if one.is_cpu else _start_download(one) for one in tensors]
    wait_for(one.device for one in tensors)
    return copies


def wait_for(devices: Iterable[torch.device]) -> None:
    for device in set(devices):
        if device.type != "cpu":
            _current_stream(device).synchronize()


def copy_to(device: torch.device, source: Tensor) -> Tensor:
    """From contiguous memory on the host, which is free on return."""
    if device.type == "cpu":
        return source.clone()
    copy = torch.empty_like(source, device=device)
    step = _CHUNK_BYTES // source.itemsize
    for here, there in zip(source.view(-1).split(step), copy.view(-1).split(step), strict=True):
        _send(_pinned_like(there).copy_(here), there)
    return copy


def copy_rows(source: Tensor, rows: Tensor, out: Tensor) -> None:
    """`out[:] = source[rows]`, where `rows` is on the host, and `source` there or on the device of `out`."""
    if source.device == out.device:
        torch.index_select(source, 0, rows.to(out.device, non_blocking=True), out=out)
        return
    step = max(1, _CHUNK_BYTES // (source.shape[1] * source.itemsize))
    for some, there in zip(rows.split(step), out.split(step), strict=True):
        _send(torch.index_select(source, 0, some, out=_pinned_like(there)), there)


class CopyStream:
    """A thread with a stream of its own, whose uploads overlap the work on the main one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module: Any = torch.get_device_module(device)
        self._stream = self._module.Stream(device)
        self._thread = ThreadPoolExecutor(1)

    def submit[Value](self, upload: Callable[[], Value]) -> Future[Value]:
        """Done once the device has the result. Whatever `upload` reads on the device must be there already."""

        def run() -> Value:
            with self._module.stream(self._stream):
                value = upload()
            self._stream.synchronize()
            return value

        return self._thread.submit(run)

    def hand_over(self, tensors: Iterable[Tensor]) -> None:
        """To the caller's stream. Otherwise their memory could be reused here while that one still reads it."""
        for tensor in tensors:
            tensor.record_stream(_current_stream(self._device))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


def _start_download(tensor: Tensor) -> Tensor:
    # Pinned memory is also memory that torch keeps: fresh pages would cost more than the transfer.
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return copy.copy_(tensor.detach(), non_blocking=True)


def _pinned_like(tensor: Tensor) -> Tensor:
    if len(_in_flight.events) == _CHUNKS_IN_FLIGHT:
        oldest = _in_flight.events.popleft()
        if not oldest.query():
            oldest.synchronize()
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)


def _send(chunk: Tensor, out: Tensor) -> None:
    """torch keeps a pinned buffer until its copy is done."""
    out.copy_(chunk, non_blocking=True)
    _in_flight.events.append(_current_stream(out.device).record_event())
