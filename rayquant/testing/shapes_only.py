"""Arithmetic for a stand-in device that gives shapes and indices but no values, so that any size can be counted.

Large tensors are allocated and never touched, so they take no memory. Routers choose experts at random.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rayquant.testing.memory import storage_of, tensors_in
from rayquant.testing.operators import WAITING, WITHOUT_KERNEL

FLOPS_16 = "16-bit operations"
FLOPS_32 = "32-bit operations"
FACTORING_FLOPS = "operations in factorisations"
MEMORY_BYTES = "bytes through the device's memory"
ATTENTION_TOKENS = "tokens through attention"

_MOST_INDICES = 1 << 22
_MOST_OTHER_VALUES = 1 << 17
_ALWAYS_COMPUTED = WITHOUT_KERNEL | WAITING | {"repeat_interleave"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "addmm_", "baddbmm_", "_grouped_mm"}
_GATHERS = {"index_select", "index", "gather", "embedding"}
_SCATTERS = {"index_add_", "index_copy_", "index_put_", "scatter_"}


class ShapesOnly:
    def __init__(self, experts: int, skew: float = 0.0) -> None:
        """The logarithms of the experts' popularities have the standard deviation `skew`."""
        self.counts = Counter[str]()
        self._random = torch.Generator().manual_seed(0)
        self._popularity = (skew * torch.randn(experts, generator=self._random)).exp()
        self._outlines: dict[Hashable, Any] = {}
        self._choices: dict[torch.Size, Tensor] = {}

    def operator(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], on_device: bool) -> Any:
        name = operator.overloadpacket.__name__
        inputs = tensors_in((args, kwargs))
        if name in _ALWAYS_COMPUTED or any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta":
            return operator(*args, **kwargs)
        # The result's shape depends on the mask's values.
        if name == "index" and inputs[-1].dtype == torch.bool:
            return operator(*args, **kwargs)
        result = _written(operator, args, kwargs) or self._outline(operator, args, kwargs)
        outputs = tensors_in(result)
        if on_device:
            self._count(name, inputs, outputs)
        if all(_has_values(tensor, on_device) for tensor in (*inputs, *outputs)):
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        result = tree_map_only(Tensor, _blank, result)
        if name == "sort":
            result[1].copy_(torch.arange(result[1].shape[-1]))
        if name == "topk" and args[0].shape[-1] == len(self._popularity):
            result[1].copy_(self._routed(result[1].shape))
        return result

    def attention(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """As a fused, causal kernel."""
        rows, heads, length, width = query.shape
        self.counts[FLOPS_16] += rows * heads * length**2 * (width + value.shape[-1])
        self.counts[ATTENTION_TOKENS] += rows * length
        return query.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)

    def _outline(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result on the meta device, whose kernels are slow enough to be worth a cache."""
        key = (operator, _signature(args), _signature(list(kwargs.items())))
        if key not in self._outlines:
            meta_args, meta_kwargs = tree_map_only(Tensor, _meta, (args, dict(kwargs)))
            if any(argument.name == "device" for argument in operator._schema.arguments):
                meta_kwargs["device"] = "meta"
            self._outlines[key] = operator(*meta_args, **meta_kwargs)
        return self._outlines[key]

    def _routed(self, shape: torch.Size) -> Tensor:
        if shape not in self._choices:
            odds = self._popularity.expand(shape[:-1].numel(), -1)
            self._choices[shape] = torch.multinomial(odds, shape[-1], generator=self._random).view(shape)
        return self._choices[shape]

    def _count(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if name in _PRODUCTS:
            left = inputs[1] if "add" in name else inputs[0]
            self.counts[FLOPS_16 if left.itemsize == 2 else FLOPS_32] += 2 * outputs[0].numel() * left.shape[-1]
        elif name == "linalg_cholesky_ex":
            self.counts[FACTORING_FLOPS] += inputs[0].numel() * inputs[0].shape[-1] // 3
        elif name == "linalg_solve_triangular":
            self.counts[FACTORING_FLOPS] += inputs[1].numel() * inputs[0].shape[-1]
        elif name in _GATHERS:
            self.counts[MEMORY_BYTES] += 2 * touched_bytes(outputs)
        elif name in _SCATTERS:
            self.counts[MEMORY_BYTES] += 3 * touched_bytes(inputs[-1:])
        elif name in ("copy_", "fill_", "zero_") or name.startswith(("new_", "zeros", "ones", "full")):
            self.counts[MEMORY_BYTES] += touched_bytes([*inputs[1:], *outputs])
        else:
            self.counts[MEMORY_BYTES] += touched_bytes([*inputs, *outputs])


def touched_bytes(tensors: Sequence[Tensor]) -> int:
    """A broadcast tensor is read once."""
    return sum(min(tensor.nbytes, storage_of(tensor).nbytes()) for tensor in tensors)


def _written(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    if not operator._schema.is_mutable:
        return []
    return [kwargs[argument.name] for argument in operator._schema.arguments if argument.is_out] or [args[0]]


def _has_values(tensor: Tensor, on_device: bool) -> bool:
    if tensor.dtype == torch.int64:
        return tensor.numel() <= _MOST_INDICES
    return tensor.numel() <= _MOST_OTHER_VALUES and not (on_device and tensor.is_floating_point())


def _blank(outline: Tensor) -> Tensor:
    """Whatever may be looked at is harmless: floats are 1, conditions hold, and indices and error codes are 0."""
    tensor = torch.empty_strided(outline.shape, outline.stride(), dtype=outline.dtype)
    if _has_values(tensor, on_device=False):
        tensor.fill_(tensor.is_floating_point() or tensor.dtype == torch.bool)
    return tensor


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)
