from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any

from torch import Tensor, nn

from rayquant.kernels.quantizers.activations import InputRounding


class StopForward(Exception):
    """Leaves a forward pass that has given what was wanted of it."""


class forwards_replaced:
    """Replace `forward` on these instances alone, and catch `StopForward`.

    Since Python 3.12 a generator that catches an exception forms a reference cycle with it, which would keep every
    tensor of the stopped pass until the garbage collector runs. So this is no `contextmanager`.
    """

    def __init__(self, replacements: Mapping[nn.Module, Callable[..., Any]]) -> None:
        self._replacements = replacements

    def __enter__(self) -> None:
        for module, forward in self._replacements.items():
            vars(module)["forward"] = forward

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool | None:
        for module in self._replacements:
            del vars(module)["forward"]
        return kind is StopForward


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


def round_inputs(linear: nn.Module, rounding: InputRounding) -> None:
    """A hook would also round what `forwards_replaced` sees of the input."""
    vars(linear)["input_rounding"] = rounding
    if not isinstance(linear, _RoundsInputs):
        linear.__class__ = _rounding(type(linear))  # type: ignore[arg-type]


class _RoundsInputs(nn.Module):
    input_rounding: InputRounding

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward(self.input_rounding(inputs), *args, **kwargs)


@cache
def _rounding(kind: type) -> type:
    return type(kind.__name__, (_RoundsInputs, kind), {})


def as_rows(tensor: Tensor) -> Tensor:
    """[..., K] as [tokens, K]."""
    return tensor.reshape(-1, tensor.shape[-1])
