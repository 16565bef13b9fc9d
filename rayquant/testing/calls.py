"""torch's calls as Python makes them: where each one runs, and what a real device would refuse or get wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rayquant.testing.machine import BYTES_TO_DEVICE, BYTES_TO_HOST, Machine
from rayquant.testing.memory import DeviceMemory, allocation_of, memory_of, storage_of, tensors_in

_CONVERSIONS = {"to", "cpu", "cuda", "xpu", "type_as"}
_HOST_ONLY = {"numpy", "__array__", "pin_memory"}
# These take no more than a shape or a type from their second tensor.
_ANY_DEVICES = {"__set__", "expand_as", "view_as", "_has_compatible_shallow_copy_type"}
_READS_WITHOUT_AN_OPERATOR = {"numpy", "__array__", "tolist"}


class Calls(TorchFunctionMode):
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = function.__name__
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _ANY_DEVICES:
            return function(*args, **kwargs)
        if name == "record_stream":
            return _hand_over(args[0])
        if name in _CONVERSIONS:
            return self._converted(args[0], **_conversion(name, args[1:]) | kwargs)
        if name == "copy_":
            return self._copy(*args, **kwargs)
        if name in _HOST_ONLY and memory_of(args[0]):
            raise TypeError(f"{name} cannot take a tensor that is on a device; copy it to the host first.")
        if name == "pin_memory":
            return args[0].clone()
        if name in _READS_WITHOUT_AN_OPERATOR:
            return self._read(function, *args, **kwargs)
        if name in ("tensor", "as_tensor"):
            return self._from_data(function, *args, **kwargs)
        return self._computed(function, args, kwargs)

    def _attribute(self, getter: Any, tensor: Tensor) -> Any:
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cpu", f"is_{self._machine.device_type}") and (memory := memory_of(tensor)):
            return memory.device if name == "device" else name != "is_cpu"
        return getter(tensor)

    def _computed(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = function.__name__
        if kwargs.get("device") is None:
            # The memo of a deep copy holds tensors of any device.
            memory = _common_memory(name, tensors_in(args[0] if name == "__deepcopy__" else (args, kwargs)))
        else:
            memory = self._machine.memory(kwargs["device"])
            kwargs = kwargs | {"device": "cpu"} if memory else kwargs
        if memory and kwargs.get("generator"):
            raise RuntimeError(f"{name} on {memory.device} was given the host's generator.")
        if memory and name == "scaled_dot_product_attention":
            return self._machine.run_as_kernel(self._machine.arithmetic.attention, *args, **kwargs)
        return self._on(memory, lambda: function(*args, **kwargs))

    def _on(self, memory: DeviceMemory | None, call: Callable[[], Any]) -> Any:
        self._machine.thread.computing_on = memory
        try:
            result = call()
        finally:
            self._machine.thread.computing_on = None
        if memory:
            self._machine.place(result, memory)
        return result

    def _converted(self, tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
        source = memory_of(tensor)
        target = source if device is None else self._machine.memory(device)
        if device is not None and not target:
            kwargs["device"] = device
        result: Tensor
        if source is target:
            result = self._on(target, lambda: tensor.to(**kwargs))
            return result
        kwargs["copy"] = True
        result = tensor.to(**kwargs)
        self._transfer(result, target, non_blocking)
        return result

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        memory = memory_of(target)
        if memory is memory_of(source):
            self._on(memory, lambda: target.copy_(source))
        else:
            self._transfer(target.copy_(source), memory, non_blocking)
        return target

    def _from_data(self, function: Any, data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        tensor: Tensor = function(data, *args, **kwargs)
        return self._converted(tensor, device)

    def _read(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if memory_of(tensor):
            self._machine.counts[BYTES_TO_HOST] += tensor.nbytes
            self._machine.wait()
        check_arrived(self._machine, [tensor])
        return function(tensor, *args, **kwargs)

    def _transfer(self, copy: Tensor, target: DeviceMemory | None, non_blocking: bool) -> None:
        machine = self._machine
        machine.counts[BYTES_TO_DEVICE if target else BYTES_TO_HOST] += copy.nbytes
        if target:
            machine.place(copy, target)
        else:
            machine.thread.downloading.add(storage_of(copy))
        if not non_blocking:
            machine.wait()


def check_arrived(machine: Machine, tensors: Sequence[Tensor]) -> None:
    downloading = machine.thread.downloading
    if downloading and any(storage_of(tensor) in downloading for tensor in tensors):
        raise RuntimeError("The host reads a copy from the device that nobody has waited for.")


def _hand_over(tensor: Tensor) -> None:
    allocation = allocation_of(tensor)
    if not allocation:
        raise RuntimeError("record_stream needs a tensor that is on a device.")
    allocation.stream = None


def _conversion(name: str, args: Sequence[Any]) -> dict[str, Any]:
    """The keywords of `Tensor.to` for such a call."""
    keywords: dict[str, Any] = {} if name in ("to", "type_as") else {"device": name}
    for argument in args:
        if isinstance(argument, Tensor):
            memory = memory_of(argument)
            keywords |= {"device": memory.device if memory else argument.device, "dtype": argument.dtype}
        elif isinstance(argument, torch.dtype):
            keywords["dtype"] = argument
        elif isinstance(argument, bool):
            keywords["non_blocking"] = argument
        elif argument is not None:
            keywords["device"] = argument
    return keywords


def _common_memory(name: str, tensors: Sequence[Tensor]) -> DeviceMemory | None:
    memories = list(map(memory_of, tensors))
    memory = next(filter(None, memories), None)
    elsewhere = [tensor for tensor, own in zip(tensors, memories, strict=True) if own is not memory]
    if not elsewhere:
        return memory
    is_first_on_device = memories[0] is memory
    # The host's tensors may index a device's, and be scalar operands that are not written to.
    is_indexed = name in ("__getitem__", "__setitem__") and is_first_on_device
    writes_first = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    takes_scalars = name not in ("cat", "stack") and (is_first_on_device or not writes_first)
    are_scalars = all(not tensor.ndim for tensor in elsewhere)
    if not any(map(memory_of, elsewhere)) and (is_indexed or (takes_scalars and are_scalars)):
        return memory
    places = sorted({str(own.device) if own else "cpu" for own in memories})
    raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {' and '.join(places)}.")
