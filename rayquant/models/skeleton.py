"""A model with no weights, whose own forward pass makes the arguments for any one of its layers."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from rayquant.errors import RayquantError, first_line
from rayquant.models.config import Config
from rayquant.models.patching import StopForward, forwards_replaced, hidden_states


class Call(NamedTuple):
    """A layer's arguments. The hidden states come first."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Skeleton:
    def __init__(self, config: Config, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.model = _build(copy.deepcopy(config), dtype)
        self.text_config = self.model.config.get_text_config()
        self.layers_name, self.layers = _find_layers(self.model, self.text_config.num_hidden_layers)
        self.decoder_name = self.layers_name.rpartition(".")[0]
        self.decoder = self.model.get_submodule(self.decoder_name)
        self.embedding, self.head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        names = {module: name for name, module in self.model.named_modules()}
        self.embedding_name, self.head_name = names[self.embedding], names[self.head]
        self._make_buffers(self.decoder, skip=self.layers)

    def outer_names(self) -> list[str]:
        """The tensors outside the layers that text passes through."""
        inside = self.decoder.state_dict(prefix=f"{self.decoder_name}.")
        head = self.head.state_dict(prefix=f"{self.head_name}.")
        return [name for name in inside | head if not name.startswith(f"{self.layers_name}.")]

    def blank_layer(self, index: int) -> nn.Module:
        """A copy of a layer for weights to be put in, while the skeleton's own stays empty."""
        shared = {id(config): config for config in (self.model.config, self.text_config)}
        layer: nn.Module = copy.deepcopy(self.layers[index], shared)
        self._make_buffers(layer)
        return layer

    def embed(self, ids: Tensor) -> Tensor:
        """What the first layer is given. Needs the embedding's weights."""
        states: Tensor = self._intercept(0, ids, {}).args[0]
        return states

    def call(self, index: int, ids: Tensor, previous: Any) -> Call:
        """Layer `index`'s arguments, given all that the layer before returned (for the first: the embeddings)."""
        call = self._intercept(index, ids, self._stand_ins(index, previous))
        return call if index else Call((previous, *call.args[1:]), call.kwargs)

    def logits(self, ids: Tensor, last: Any) -> Tensor:
        """The model's output, given what its last layer returned. Needs the head's weights."""
        with forwards_replaced(self._stand_ins(len(self.layers), last)):
            logits: Tensor = self.model(input_ids=ids, use_cache=False).logits
        return logits

    def _stand_ins(self, index: int, previous: Any) -> dict[nn.Module, Callable[..., Any]]:
        def no_embedding(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return hidden_states(previous).new_zeros(*ids.shape, self.embedding.weight.shape[1])

        done = dict.fromkeys(list(self.layers)[:index], lambda *_, **__: previous)
        return {self.embedding: no_embedding, **done}

    def _intercept(self, index: int, ids: Tensor, stand_ins: Mapping[nn.Module, Callable[..., Any]]) -> Call:
        calls = []

        def record(*args: Any, **kwargs: Any) -> None:
            calls.append(Call(args or (kwargs.pop("hidden_states"),), kwargs))
            raise StopForward

        with forwards_replaced({**stand_ins, self.layers[index]: record}):
            self.model(input_ids=ids, use_cache=False)
        return calls[0]

    def _make_buffers(self, root: nn.Module, skip: nn.Module | None = None) -> None:
        """Compute the buffers that no checkpoint holds, such as rotary frequencies."""
        skipped = set(skip.modules()) if skip is not None else set()
        owner = self.decoder if isinstance(self.decoder, PreTrainedModel) else self.model
        for module in root.modules():
            buffers = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
            if module in skipped or not buffers:
                continue
            for name, buffer in buffers.items():
                if buffer is not None:
                    # NaN exposes a buffer that the family's initialisation leaves out.
                    blank = torch.nan if buffer.is_floating_point() else 0
                    module._buffers[name] = torch.full_like(buffer, blank, device=self.device)
            owner._init_weights(module)


def install(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Put tensors in place of those with these names, without copying them. Gradients flow to those that take any."""
    for name, tensor in tensors.items():
        owner_name, _, leaf = name.rpartition(".")
        owner = module.get_submodule(owner_name)
        if leaf in owner._parameters:
            owner._parameters[leaf] = tensor if tensor.requires_grad else nn.Parameter(tensor, requires_grad=False)  # type: ignore[assignment]
        else:
            owner._buffers[leaf] = tensor


@contextmanager
def installed(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Install tensors for a while."""
    before = {name: attrgetter(name)(module) for name in tensors}
    install(module, tensors)
    try:
        yield
    finally:
        install(module, before)


def _build(config: Config, dtype: torch.dtype) -> Any:
    # A wrapper's own class has the names that its checkpoint uses; the causal LM may be the text model alone.
    wrapped = config.get_text_config() is not config
    factory = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    try:
        with torch.device("meta"):
            model = factory.from_config(config, dtype=dtype, trust_remote_code=False)
    except Exception as error:
        raise RayquantError(
            f"The architecture {config.model_type} cannot be built as a causal language model ({first_line(error)})."
        ) from None
    return model.eval().requires_grad_(False)


def _find_layers(model: Any, count: int) -> tuple[str, nn.ModuleList]:
    inside = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count and module in inside:
            return name, module
    raise RayquantError(f"The architecture {model.config.model_type} has no list of {count} decoder layers.")
