"""Seeing which matrices multiply which inputs, also where no module's call shows it, as in most routers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm)


class ProductWatch(TorchFunctionMode):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._matrices = {key: tensor for key, tensor in layer.named_parameters() if tensor.ndim == 2}
        self.inputs: dict[str, list[Tensor]] = {}
        """By a matrix's key, all that it multiplied as a linear's weight does."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) > 1 and (func is nn.functional.linear or func in _MATMULS) and args[1].ndim == 2:
            weight = args[1] if func is nn.functional.linear else args[1].T
            for key, matrix in self._matrices.items():
                if weight.is_set_to(matrix):
                    self.inputs.setdefault(key, []).append(args[0].clone())
        return func(*args, **kwargs or {})
