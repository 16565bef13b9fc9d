from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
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


def hidden_states(value: Any) -> Tensor:
    """The hidden states in what a layer or one of its blocks returns."""
    states: Tensor = value[0] if isinstance(value, tuple) else value
    return states


def as_rows(tensor: Tensor) -> Tensor:
    """[..., K] as [tokens, K]."""
    return tensor.reshape(-1, tensor.shape[-1])
