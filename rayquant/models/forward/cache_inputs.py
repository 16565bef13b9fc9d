"""What a layer's attention puts in the KV cache."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from rayquant.errors import RayquantError
from rayquant.models.forward.layer_state import Call
from rayquant.models.forward.patching import StopForward, forwards_replaced

# Code that comes with a model has the older name.
_KEYWORDS = ("cache", "past_key_values")


class _Recorder:
    """Stands in for the cache, and ends the pass before attention is computed."""

    recorded: tuple[Tensor, Tensor] | None = None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> None:
        self.recorded = keys, values
        raise StopForward


def cache_keyword(attention: nn.Module) -> str | None:
    """None if the module has no keys and values of its own to cache, as linear attention has not."""
    if not hasattr(attention, "is_causal"):
        return None
    parameters = inspect.signature(attention.forward).parameters
    return next((keyword for keyword in _KEYWORDS if keyword in parameters), None)


def cache_inputs(layer: nn.Module, attention_name: str, call: Call) -> tuple[Tensor, Tensor]:
    """The keys and the values. Under MLA they are the latent and the keys' rotary part."""
    attention = layer.get_submodule(attention_name)
    forward: Callable[..., Any] = attention.forward
    keyword = cache_keyword(attention) or _KEYWORDS[0]
    recorder = _Recorder()

    def recording(*args: Any, **kwargs: Any) -> Any:
        others = {name: value for name, value in kwargs.items() if name not in _KEYWORDS}
        return forward(*args, **others, **{keyword: recorder})

    with forwards_replaced({attention: recording}):
        layer(*call.args, **call.kwargs)
    if recorder.recorded is None:
        raise RayquantError(f"its {attention_name} puts nothing in a KV cache, so --kv-cache cannot be set.")
    return recorder.recorded
