"""Tensors in the object store, as raw bytes. Pickled by torch they are copied twice, with their whole storage."""

import warnings

import numpy as np
import torch
from numpy.typing import NDArray
from ray.util import register_serializer
from torch import Tensor

from rayquant.actors.messages import reception
from rayquant.kernels.transfer import copy_bytes

Envelope = tuple[NDArray[np.uint8], torch.dtype, torch.Size]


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
    reception.bytes += raw.nbytes
    if reception.maps and raw.size:
        return torch.from_numpy(raw).view(dtype).view(shape)
    # A copy, since torch ignores the store's read-only flag, and a write in place would reach later readers.
    tensor = torch.empty(shape, dtype=dtype, device="cpu" if reception.maps else reception.device)
    copy_bytes(torch.from_numpy(raw), tensor.view(-1).view(torch.uint8))
    return tensor
