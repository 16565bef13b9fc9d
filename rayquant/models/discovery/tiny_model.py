"""A shrunken random copy of a model, on which its structure is found and checked before a weight is read."""

import copy
import re
from typing import Any

import torch
from torch import Tensor, nn

from rayquant.errors import RayquantError
from rayquant.models.hf.config import Config
from rayquant.models.hf.meta_model import MetaModel, install

_ROWS = 2
_TOKENS = 23
_MOST_WEIGHTS = 1 << 29
_LAYER_NUMBER = re.compile(r"layer_(idx|id|index|number|num)")


class TinyModel:
    """A whole float32 model with random weights, and a record of one ordinary forward pass."""

    def __init__(self, config: Config) -> None:
        self.meta_model = MetaModel(config, torch.float32, torch.device("cpu"))
        self._random = torch.Generator().manual_seed(0)
        self._weights_left = _MOST_WEIGHTS
        self._fill_with_weights()
        self.ids = torch.randint(3, self.meta_model.text_config.vocab_size, (_ROWS, _TOKENS), generator=self._random)
        self.returned: list[Any] = []
        """By each layer."""
        self._ran: list[nn.Module] = []
        self.logits = self._recorded_pass()

    def _fill_with_weights(self) -> None:
        meta_model = self.meta_model
        blanks = meta_model.model.state_dict()
        install(
            meta_model.model, {name: self._random_like(name, blanks[name]) for name in meta_model.non_layer_names()}
        )
        # The layers share their weights, so that depth takes no memory.
        weights: dict[object, Tensor] = {}
        for index in range(len(meta_model.layers)):
            layer = meta_model.blank_layer(index)
            meta_model.layers[index] = layer
            for name, blank in layer.state_dict().items():
                if (name, blank.shape) not in weights:
                    weights[name, blank.shape] = self._random_like(name, blank)
                install(layer, {name: weights[name, blank.shape]})

    def _recorded_pass(self) -> Tensor:
        hooks = [layer.register_forward_hook(self._record) for layer in self.meta_model.layers]
        logits: Tensor = self.meta_model.model(input_ids=self.ids, use_cache=False).logits
        for hook in hooks:
            hook.remove()
        if not logits.isfinite().all():
            raise RayquantError("the logits are not finite")
        if self._ran != list(self.meta_model.layers):
            raise RayquantError("text does not pass through each layer exactly once")
        return logits

    def _record(self, layer: nn.Module, arguments: Any, output: Any) -> None:
        self._ran.append(layer)
        self.returned.append(copy.deepcopy(output))

    def _random_like(self, name: str, blank: Tensor) -> Tensor:
        self._weights_left -= blank.numel()
        if self._weights_left < 0:
            raise RayquantError("too many weights are left once it is shrunk")
        if not blank.is_floating_point():
            return torch.ones_like(blank, device="cpu")
        values = torch.empty(blank.shape, dtype=torch.float32)
        if name.endswith("bias"):
            return values.uniform_(-0.2, 0.2, generator=self._random)
        if blank.ndim < 2:
            return values.uniform_(0.5, 1.5, generator=self._random)
        return values.uniform_(-1, 1, generator=self._random).mul_(blank.shape[-1] ** -0.5)


def signature(layer: nn.Module) -> object:
    """Equal for layers that are built and set alike. A clamp on only some layers, for one, decides a fold."""
    modules = tuple((name, type(module), _options(module)) for name, module in layer.named_modules())
    return modules, tuple((name, tensor.shape) for name, tensor in layer.state_dict().items())


def _options(module: nn.Module) -> tuple[tuple[str, object], ...]:
    plain = ((name, value) for name, value in vars(module).items() if isinstance(value, int | float | str | None))
    return tuple((name, value) for name, value in plain if not _LAYER_NUMBER.fullmatch(name))
