"""A shrunken random copy of a model, on which its structure is found and checked before a weight is read.

Layers, heads and experts keep their numbers, so that what holds for the copy's layout holds for the model's.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rayquant.models.config import Config
from rayquant.models.skeleton import Skeleton, install

# All different, so that no two axes agree by accident.
_WIDTHS = {
    "vocab_size": 120,
    "intermediate_size": 56,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
    "shared_intermediate_size": 40,
    "q_lora_rank": 28,
    "kv_lora_rank": 20,
}
_HEAD_WIDTH = 8
_ROWS, _TOKENS = 2, 12


def shrunken_configs(config: Config) -> Iterator[Config]:
    """The smallest first. Some families tie other settings to the head width, which the second therefore keeps."""
    for narrow_heads in (True, False):
        small = copy.deepcopy(config)
        text = small.get_text_config()
        for name, width in _WIDTHS.items():
            if isinstance(value := getattr(text, name, None), int) and value > width:
                setattr(text, name, width)
        if getattr(text, "pad_token_id", None) is not None:
            text.pad_token_id = 0
        heads = getattr(text, "num_attention_heads", None)
        if narrow_heads and isinstance(heads, int):
            text.hidden_size = min(text.hidden_size, heads * _HEAD_WIDTH)
            if vars(text).get("head_dim") and not hasattr(text, "qk_rope_head_dim"):
                text.head_dim = min(text.head_dim, _HEAD_WIDTH)
        yield small


class Miniature:
    """A whole float32 model with random weights, and a record of one ordinary forward pass."""

    def __init__(self, config: Config) -> None:
        self.random = torch.Generator().manual_seed(0)
        self.skeleton = skeleton = Skeleton(config, torch.float32, torch.device("cpu"))
        whole = skeleton.model.state_dict()
        install(skeleton.model, {name: self._random_like(name, whole[name]) for name in skeleton.outer_names()})
        weights: dict[object, dict[str, Tensor]] = {}
        for index, kind in enumerate(map(signature, skeleton.layers)):
            layer = skeleton.layers[index] = skeleton.blank_layer(index)
            if kind not in weights:
                weights[kind] = {name: self._random_like(name, blank) for name, blank in layer.state_dict().items()}
            install(layer, weights[kind])
        self.ids = torch.randint(skeleton.text_config.vocab_size, (_ROWS, _TOKENS), generator=self.random)
        # stream[i] is what layer i follows on from.
        self.stream: list[Any] = [skeleton.embed(self.ids)]
        hooks = [layer.register_forward_hook(self._record) for layer in skeleton.layers]
        self.logits: Tensor = skeleton.model(input_ids=self.ids, use_cache=False).logits
        for hook in hooks:
            hook.remove()

    def _record(self, layer: nn.Module, arguments: Any, output: Any) -> None:
        self.stream.append(copy.deepcopy(output))

    def _random_like(self, name: str, blank: Tensor) -> Tensor:
        if not blank.is_floating_point():
            return torch.zeros_like(blank, device="cpu")
        values = torch.empty(blank.shape, dtype=torch.float32)
        if name.endswith("bias"):
            return values.uniform_(-0.2, 0.2, generator=self.random)
        if blank.ndim < 2:
            return values.uniform_(0.5, 1.5, generator=self.random)
        return values.uniform_(-1, 1, generator=self.random).mul_(blank.shape[-1] ** -0.5)


def signature(layer: nn.Module) -> object:
    """Equal for layers that are built alike."""
    modules = tuple((name, type(module)) for name, module in layer.named_modules())
    return modules, tuple((name, tensor.shape) for name, tensor in layer.state_dict().items())
