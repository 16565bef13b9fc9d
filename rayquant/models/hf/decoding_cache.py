"""A cache of keys and values that grows in place. transformers' own copies all that it holds for each new token."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer


def with_room(cache: Any, tokens: int) -> Any:
    """Give the plain attention layers of `cache` room for more `tokens`. Other kinds of layer stay as they are."""
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.is_initialized:
            cache.layers[index] = _PreallocatedLayer(layer, tokens)
    return cache


class _PreallocatedLayer(DynamicLayer):
    def __init__(self, layer: Any, tokens: int) -> None:
        self.__dict__.update(vars(layer))
        self._buffers = [pad(held, (0, 0, 0, tokens)) for held in (layer.keys, layer.values)]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        stop = start + key_states.shape[-2]
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[..., start:stop, :] = states
        self.keys, self.values = (buffer[..., :stop, :] for buffer in self._buffers)
        return self.keys, self.values
