"""A worker's way to stored values: from its device if they are still there, and else from the object store."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayquant.kernels.transfer import copy_to, to_host
from rayquant.tasks.device_cache import CacheKey, DeviceCache
from rayquant.tasks.stored import OutputKey, Stored, pickle_without, unpickle_with


class RawTensor(NamedTuple):
    """Ray maps an array from its store without a copy. Pickled by torch, a tensor would be copied twice."""

    content: NDArray[np.uint8]
    dtype: torch.dtype
    shape: torch.Size

    @classmethod
    def of(cls, tensor: Tensor) -> "RawTensor":
        return cls(tensor.view(-1).view(torch.uint8).numpy(), tensor.dtype, tensor.shape)

    def mapped(self) -> Tensor:
        if not self.content.size:
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.from_numpy(self.content).view(self.dtype).view(self.shape)


class Payload(NamedTuple):
    """A value as the object store holds it."""

    outline: bytes
    tensors: list[RawTensor]


Fetch = Callable[[Sequence[Stored[Any]]], list[Payload]]


class ActivationStore:
    def __init__(self, fetch: Fetch, cache: DeviceCache, device: torch.device, node: str) -> None:
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        self._fetch = fetch
        self._cache = cache
        self._device = device
        self._node = node
        self._received: set[OutputKey] = set()
        self._received_sizes: list[int] = []

    def payload(self, key: OutputKey, value: object, keep_on_device: bool) -> Payload:
        outline, tensors = pickle_without(Tensor, value)
        if keep_on_device and self._device.type != "cpu":
            self._cache.add(CacheKey("stored", key), (outline, tensors), tensors)
        return Payload(outline, list(map(RawTensor.of, to_host(tensors))))

    def get[Value](self, stored: Stored[Value]) -> Value:
        """On the device. It may be changed in place, unless it was stored with `keep_on_device`."""
        value: Value
        if cached := self._cache.get(CacheKey("stored", stored.key)):
            value = unpickle_with(*cached)
        else:
            (payload,) = self.pull([stored])
            value = unpickle_with(payload.outline, [copy_to(self._device, raw.mapped()) for raw in payload.tensors])
        return value

    def view[Value](self, stored: Stored[Value]) -> Value:
        """On the host, in the store's own memory. torch ignores that this is read-only, so nothing may write to it."""
        (payload,) = self.pull([stored])
        value: Value = unpickle_with(payload.outline, [raw.mapped() for raw in payload.tensors])
        return value

    def nearest[Value](self, stored: Stored[Value]) -> Value:
        """Wherever it is without a copy, for reading a part of it."""
        cached = self._cache.get(CacheKey("stored", stored.key))
        value: Value = unpickle_with(*cached) if cached else self.view(stored)
        return value

    def pull(self, handles: Sequence[Stored[Any]]) -> list[Payload]:
        """Those that are on other nodes come to this one all at once."""
        payloads = self._fetch(handles)
        for stored, payload in zip(handles, payloads, strict=True):
            if stored.node != self._node and stored.key not in self._received:
                self._received.add(stored.key)
                self._received_sizes.append(sum(raw.content.nbytes for raw in payload.tensors))
        return payloads

    def retain(self, live_keys: frozenset[OutputKey]) -> None:
        self._received &= live_keys
        self._cache.drop(lambda key: isinstance(key.owner, OutputKey) and key.owner not in live_keys)

    def take_received_bytes(self) -> int:
        """From other nodes, since this was last asked."""
        sizes = self._received_sizes
        self._received_sizes = []
        return sum(sizes)
