from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from torch import Tensor, nn


class StopForward(Exception):
    """Leaves a forward pass that has given what was wanted of it."""


@contextmanager
def forwards_replaced(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Replace `forward` on these instances alone, and catch `StopForward`."""
    for module, forward in replacements.items():
        vars(module)["forward"] = forward
    try:
        yield
    except StopForward:
        pass
    finally:
        for module in replacements:
            del vars(module)["forward"]


@contextmanager
def attributes_set(root: nn.Module, names: Sequence[str], value: Any) -> Iterator[None]:
    """`names` are dotted paths from `root`."""
    places = [(reduce(getattr, path, root), leaf) for *path, leaf in (name.split(".") for name in names)]
    before = [getattr(*place) for place in places]
    for place in places:
        setattr(*place, value)
    try:
        yield
    finally:
        for place, old in zip(places, before, strict=True):
            setattr(*place, old)


def as_rows(tensor: Tensor) -> Tensor:
    """[..., K] as [tokens, K]."""
    return tensor.reshape(-1, tensor.shape[-1])
