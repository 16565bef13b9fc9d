"""Reading float weights from a checkpoint, packed or not, one tensor at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats.registry import FORMATS
from rayquant.formats.tensor_files import DTYPES, Entry
from rayquant.kernels.quantized import Quantized


@dataclass(frozen=True)
class Checkpoint:
    """Tensors by their names on disk. A packed linear appears as its float `weight`."""

    entries: Mapping[str, Entry]
    quantization: Mapping[str, Any] | None = None

    def keys(self) -> Iterator[str]:
        for key in self.entries:
            module, _, leaf = key.rpartition(".")
            if not self.quantization or not self.is_packed(module):
                yield key
            elif leaf == (layout := FORMATS[self.quantization["quant_method"]]).CODES:
                yield f"{module}.weight"
            elif leaf not in layout.TENSORS:
                yield key

    def is_packed(self, module: str) -> bool:
        if not self.quantization:
            return False
        return f"{module}.{FORMATS[self.quantization['quant_method']].CODES}" in self.entries

    def origin(self, key: str) -> Entry | None:
        """The stored tensor that `key` is read from."""
        module, _, leaf = key.rpartition(".")
        if self.quantization and leaf == "weight" and self.is_packed(module):
            key = f"{module}.{FORMATS[self.quantization['quant_method']].CODES}"
        return self.entries.get(key)

    def read(self, key: str, device: torch.device, dtype: torch.dtype, index: int | None = None) -> Tensor:
        """The tensor, or its `index`-th slice. Floats are given in `dtype`, and are finite."""
        module, _, leaf = key.rpartition(".")
        if leaf == "weight" and self.is_packed(module):
            tensor = self.read_packed(module, device).dequantize(dtype)
        else:
            entry = self.entries[key]
            tensor = read_tensor(entry if index is None else _slice_of(entry, index), device)
        if not tensor.is_floating_point():
            return tensor
        tensor = tensor.to(dtype)
        if not is_finite(tensor):
            raise RayquantError(f"The tensor {key} holds NaN or infinite values.")
        return tensor

    def read_packed(self, module: str, device: torch.device) -> Quantized:
        assert self.quantization
        layout = FORMATS[self.quantization["quant_method"]]
        stored = {leaf: self.entries.get(f"{module}.{leaf}") for leaf in layout.TENSORS}
        tensors = {leaf: read_tensor(entry, device) for leaf, entry in stored.items() if entry}
        try:
            return layout.decode(tensors, self.quantization)
        except KeyError as error:
            raise RayquantError(f"{module} cannot be decoded: {error.args[0]} is missing.") from None
        except RayquantError as error:
            raise RayquantError(f"{module} cannot be decoded: {error}") from None


def torch_dtype(entry: Entry) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[entry.dtype][0])
    return dtype


def read_tensor(entry: Entry, device: torch.device) -> Tensor:
    # Read, not mapped: mapped pages would count as this process's memory until the whole model had.
    raw = torch.empty(entry.nbytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    with entry.folder.open(entry.file) as file:
        file.seek(entry.offset)
        if file.readinto(raw.numpy()) != entry.nbytes:
            raise RayquantError(f"{entry.folder / entry.file} is truncated.")
    return raw.to(device, non_blocking=True).view(torch_dtype(entry)).view(entry.shape)


def is_finite(tensor: Tensor) -> bool:
    """Without a mask as large as the tensor: the extremes are finite only if every value is."""
    return not tensor.numel() or all(math.isfinite(extreme) for extreme in tensor.aminmax())


def _slice_of(entry: Entry, index: int) -> Entry:
    return replace(entry, offset=entry.offset + index * (entry.nbytes // entry.shape[0]), shape=entry.shape[1:])
