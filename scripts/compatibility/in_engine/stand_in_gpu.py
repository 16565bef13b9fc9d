"""A GPU that is not there, so that an engine takes its CUDA paths as it builds a model and loads its weights.

Tensors for it are made on the CPU, the libraries of kernels are empty, and the other ranks never answer.
"""

import importlib.abc
import importlib.machinery
import inspect
import sys
from functools import cache, wraps
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch._dynamo  # It asks about CUDA as it is imported, and has to hear the truth.
import torch.distributed as distributed
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

MEMORY_BYTES = 80 * 2**30
CAPABILITY = (9, 0)
NAME = "NVIDIA H100 80GB HBM3"
CPU = torch.device("cpu")


class _Anything(type):
    """A class that has every attribute, and that does as a base class, a decorator or a type hint."""

    def __getattr__(cls, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _anything(name)

    def __call__(cls, *args: object, **kwargs: object) -> object:
        return cls if cls.__module__ == __name__ else super().__call__(*args, **kwargs)

    def __get_pydantic_core_schema__(cls, *_: object) -> dict:
        return {"type": "any"}

    def __getitem__(cls, _: object) -> type:
        return cls

    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = __lshift__ = __getitem__

    def __iter__(cls):
        return iter(())


@cache
def _anything(name: str) -> type:
    """The same for the same name, since the engines compare their kernels' constants."""
    return _Anything(name, (), {"__module__": __name__})


class _EmptyModule(ModuleType):
    __version__ = "99.0.0"

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _anything(name)


class _EmptyLibraries(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: tuple[str, ...]) -> None:
        self.prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        is_ours = f"{name}.".startswith(self.prefixes)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _EmptyModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def empty_libraries(*names: str) -> None:
    sys.meta_path.insert(0, _EmptyLibraries(names))


def empty_kernels(*namespaces: str) -> None:
    """Every operator in these is there, does nothing, and says yes if it is asked."""
    for name in namespaces:
        setattr(torch.ops, name, _anything(name))
    torch.library.register_fake = _anything("register_fake")


def _is_gpu(value: object) -> bool:
    return isinstance(value, torch.device | str) and str(value).startswith("cuda")


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        kwargs.pop("pin_memory", None)
        if _is_gpu(kwargs.get("device")) or isinstance(kwargs.get("device"), int):
            kwargs["device"] = CPU
        if function is torch.Tensor.to:
            args = [CPU if _is_gpu(value) else value for value in args]
        return function(*args, **kwargs)


def pretend() -> None:
    """For the rest of this process."""
    properties = SimpleNamespace(
        name=NAME,
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        total_memory=MEMORY_BYTES,
        multi_processor_count=132,
        shared_memory_per_block_optin=232448,
        is_integrated=False,
    )
    answers = {
        "is_available": True,
        "device_count": 8,
        "current_device": 0,
        "current_device_index": 0,
        "get_device_capability": CAPABILITY,
        "get_device_name": NAME,
        "get_device_properties": properties,
        "mem_get_info": (MEMORY_BYTES, MEMORY_BYTES),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "current_stream": MagicMock(),
        "memory_stats": {},
    }
    answers |= dict.fromkeys(["max_memory_allocated", "memory_allocated", "memory_reserved"], 0)
    answers |= dict.fromkeys(["set_device", "set_device_index", "set_stream", "synchronize", "empty_cache"])
    for name, answer in answers.items():
        for module in (torch.cuda, torch.accelerator):
            if hasattr(module, name):
                setattr(module, name, lambda *_, _answer=answer, **__: _answer)
    for name in ("Stream", "Event"):
        setattr(torch.cuda, name, _anything(name))
    torch.Event = torch.cuda.Event
    torch.version.cuda = "13.0"
    _OnCpu().__enter__()


def join_alone(rank: int, ranks: int) -> None:
    """As one rank of several, in process groups whose collectives return at once."""
    distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    new_group = distributed.new_group

    @wraps(new_group)
    def new_fake_group(ranks=None, *_: object, **__: object):
        return new_group(ranks, backend="fake")

    distributed.new_group = new_fake_group


def without_communicators(coordinator: type) -> None:
    """An engine's process groups have a switch for each channel of their own, and all would wait for other ranks."""
    make = coordinator.__init__
    signature = inspect.signature(make)

    def make_bare(*args: object, **kwargs: object) -> None:
        given = signature.bind(*args, **kwargs).arguments
        make(**{name: False if name.startswith("use_") else value for name, value in given.items()})

    coordinator.__init__ = make_bare
