"""Watching and perturbing one layer of a miniature."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rayquant.models.patching import as_rows, forwards_replaced, hidden_states
from rayquant.models.skeleton import Call, installed

# Exact transforms move float32 outputs by about 1e-6, and wrong ones by 1e-2 or more.
TOLERANCE = 1e-4


@dataclass
class Visit:
    """One call of a module. `input` is its first argument as [tokens, K], if that is a float tensor."""

    name: str
    module: nn.Module
    input: Tensor | None
    output: Any = None


class Probe:
    def __init__(self, layer: nn.Module, call: Call) -> None:
        self.layer, self.call = layer, call
        self.visits = self.trace()
        """The modules that run exactly once, in the order that they start."""
        self.output = self.run()

    def trace(self, stand_ins: Mapping[nn.Module, Callable[..., Any]] | None = None) -> dict[str, Visit]:
        visits: list[Visit] = []

        def watch(name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            first = next(iter((*args, *kwargs.values())), None)
            is_input = isinstance(first, Tensor) and first.is_floating_point() and first.ndim > 1
            visit = Visit(name, module, as_rows(first).clone() if first is not None and is_input else None)
            visits.append(visit)
            visit.output = forward(*args, **kwargs)
            return visit.output

        watchers = {
            module: partial(watch, name, module, (stand_ins or {}).get(module, module.forward))
            for name, module in self.layer.named_modules()
            if name
        }
        with forwards_replaced(watchers):
            self.run()
        calls = Counter(visit.name for visit in visits)
        return {visit.name: visit for visit in visits if calls[visit.name] == 1}

    def run(self, changes: Mapping[str, Tensor] | None = None) -> Tensor:
        """The layer's hidden states, with some of its tensors changed for this pass."""
        with installed(self.layer, changes or {}):
            return hidden_states(self.layer(self.call.args[0].clone(), *self.call.args[1:], **self.call.kwargs))


def same_values(left: Any, right: Tensor | None) -> bool:
    if not isinstance(left, Tensor) or right is None or left.numel() != right.numel():
        return False
    return left.shape[-1] == right.shape[-1] and torch.equal(as_rows(left), right)


def agree(found: Tensor, wanted: Tensor, scale: Tensor | None = None) -> bool:
    """Whether two results are the same up to float32 rounding, relative to `scale` or to their own size."""
    return bool((found - wanted).norm() <= TOLERANCE * (wanted if scale is None else scale).norm())
