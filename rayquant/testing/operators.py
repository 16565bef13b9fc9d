"""The operators that torch's calls come down to, also in a backward pass: their launches, waits and results."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from rayquant.testing.calls import check_arrived
from rayquant.testing.machine import LAUNCHES, Machine
from rayquant.testing.memory import allocation_of, tensors_in

# The host needs their result, or its shape.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}
WITHOUT_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh", "detach"}


class Operators(TorchDispatchMode):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine = machine

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or else torch imports its compiler at the first operator."""
        return False

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        machine = self._machine
        memory = machine.thread.computing_on
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        if operator.is_view:
            return operator(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        result = machine.arithmetic.operator(operator, args, kwargs, bool(memory))
        if not memory:
            check_arrived(machine, inputs[1:] if name == "copy_" else inputs)
            return result
        if name not in WITHOUT_KERNEL:
            self._check_handed_over(name, inputs)
            machine.counts[LAUNCHES] += name != "_local_scalar_dense"
        if _waits(name, args, kwargs):
            machine.wait()
        if not operator._schema.is_mutable:
            machine.place(result, memory)
        return result

    def _check_handed_over(self, name: str, inputs: Sequence[Tensor]) -> None:
        """A real allocator would reuse such memory on its own stream, while this operator still reads it."""
        streams = {allocation.stream for allocation in map(allocation_of, inputs) if allocation}
        if streams - {None, self._machine.thread.stream}:
            raise RuntimeError(f"{name} takes a tensor from another stream, without record_stream.")


def _waits(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if name == "index":
        return any(index.dtype == torch.bool and allocation_of(index) for index in tensors_in(args[1]))
    if name == "repeat_interleave":
        return not kwargs.get("output_size")
    return name in WAITING


class CpuArithmetic:
    """Real values, from the CPU's kernels."""

    def operator(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], on_device: bool) -> Any:
        return _CUDA_ONLY.get(operator, operator)(*args, **kwargs)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return scaled_dot_product_attention(query, key, value, *args, **kwargs)


def _wide_product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return left.to(dtype) @ right.to(dtype)


def _int4_tiles(pairs: Tensor, inner_tiles: int) -> Tensor:
    """The shape of CUDA's layout, with the codes left in their order."""
    return pairs.clone().view(torch.int32).view(len(pairs) // 8, -1, 32, inner_tiles // 2)


def _int4_product(inputs: Tensor, tiles: Tensor, group_size: int, scales_and_offsets: Tensor) -> Tensor:
    scales, offsets = scales_and_offsets.float().transpose(0, 1).unbind(-1)
    pairs = tiles.view(torch.uint8).view(len(scales), -1, 1)
    codes = torch.cat([pairs // 16, pairs % 16], -1).view(len(scales), -1, group_size)
    weight = (codes.float() - 8) * scales[..., None] + offsets[..., None]
    return (inputs.float() @ weight.flatten(1).T).to(inputs.dtype)


_CUDA_ONLY: dict[Any, Any] = {
    torch.ops.aten.mm.dtype: _wide_product,
    torch.ops.aten._convert_weight_to_int4pack.default: _int4_tiles,
    torch.ops.aten._weight_int4pack_mm.default: _int4_product,
}
