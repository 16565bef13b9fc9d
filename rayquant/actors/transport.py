"""Tensors in the object store, as raw bytes. Pickled by torch they are copied twice, with their whole storage."""

import threading
import warnings
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from ray.util import register_serializer
from torch import Tensor

from rayquant.actors.messages import traffic

Envelope = tuple[NDArray[np.uint8], torch.dtype, torch.Size]

_CHUNK_BYTES, _CHUNKS_IN_FLIGHT = 1 << 25, 8

# Where each thread puts the tensors that it receives. The sender names `_open`, so it cannot be a closure.
_destination = threading.local()


def receive_on(device: torch.device) -> None:
    _destination.device, _destination.uploads = device, deque()


def register() -> None:
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    register_serializer(Tensor, serializer=_seal, deserializer=_open)


def _seal(tensor: Tensor) -> Envelope:
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if raw.is_cuda:
        # Pinned, which is also memory that torch keeps: fresh pages would cost more than the transfer.
        raw = torch.empty(raw.shape, dtype=torch.uint8, pin_memory=True).copy_(raw)
    return raw.numpy(), tensor.dtype, tensor.shape


def _open(envelope: Envelope) -> Tensor:
    raw, dtype, shape = envelope
    # Always a copy: torch ignores the store's read-only flag, and a write in place would reach later readers.
    tensor = torch.empty(shape, dtype=dtype, device=getattr(_destination, "device", "cpu"))
    traffic.opened.bytes += raw.nbytes
    destination, source = tensor.view(-1).view(torch.uint8), torch.from_numpy(raw)
    if tensor.is_cuda:
        _upload(destination, source, _destination.uploads)
    else:
        destination.copy_(source)
    return tensor


def _upload(destination: Tensor, source: Tensor, in_flight: deque[torch.cuda.Event]) -> None:
    """The next chunk is pinned while the last one travels. `source` is free on return.

    The copies are queued on the stream that will use them, and torch keeps a pinned buffer until its copy is done.
    """
    for there, here in zip(destination.split(_CHUNK_BYTES), source.split(_CHUNK_BYTES), strict=True):
        if len(in_flight) == _CHUNKS_IN_FLIGHT:
            # Or else a busy device would have all that is received pinned at once.
            in_flight.popleft().synchronize()
        there.copy_(here.pin_memory(), non_blocking=True)
        in_flight.append(torch.cuda.current_stream(destination.device).record_event())
