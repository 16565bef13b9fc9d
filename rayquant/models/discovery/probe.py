"""Watching and perturbing one layer of a tiny model."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rayquant.models.discovery.product_watch import ProductWatch
from rayquant.models.forward.layer_state import Call, hidden_states, tensors_in
from rayquant.models.forward.patching import as_rows, forwards_replaced
from rayquant.models.hf.meta_model import installed

# Exact transforms move float32 outputs by about 1e-6, and wrong ones by 1e-2 or more.
TOLERANCE = 1e-4


@dataclass
class Visit:
    """One call of a module. `input` is its first argument as [tokens, K], if that is a float tensor."""

    name: str
    module: nn.Module
    input: Tensor | None
    output: Any = None
    """A copy, since later code may write into what was `returned`."""
    returned: Any = None

    @property
    def is_intact(self) -> bool:
        return same_tensors(self.output, self.returned)


class Probe:
    def __init__(self, layer: nn.Module, call: Call) -> None:
        self.layer = layer
        self.call = call
        self.visits = self.trace()
        """The modules that run exactly once, in the order that they start."""
        with ProductWatch(layer) as self._products:
            self.output = self.run()

    def matrices_reading(self, inputs: Tensor | None) -> list[str]:
        """The keys of those that multiply these values, and no others."""
        return [key for key, seen in self._products.inputs.items() if all(same_values(one, inputs) for one in seen)]

    def is_multiplied(self, key: str) -> bool:
        return key in self._products.inputs

    def trace(self, stand_ins: Mapping[nn.Module, Callable[..., Any]] | None = None) -> dict[str, Visit]:
        visits: list[Visit] = []

        def watch(name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            first = next(iter((*args, *kwargs.values())), None)
            is_input = isinstance(first, Tensor) and first.is_floating_point() and first.ndim > 1
            visit = Visit(name, module, as_rows(first).clone() if first is not None and is_input else None)
            visits.append(visit)
            visit.returned = forward(*args, **kwargs)
            visit.output = tree_map_only(Tensor, Tensor.clone, visit.returned)
            return visit.returned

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
        return hidden_states(self.state(changes))

    def state(self, changes: Mapping[str, Tensor] | None = None) -> Any:
        call = self.call
        with installed(self.layer, changes or {}):
            return call.state(self.layer(call.args[0].clone(), *call.args[1:], **call.kwargs))


def same_tensors(left: Any, right: Any) -> bool:
    """Whether two nests of tensors hold exactly the same."""
    return all(torch.equal(*pair) for pair in zip(tensors_in(left), tensors_in(right), strict=True))


def states_agree(found: Any, wanted: Any, before: Tensor) -> bool:
    """The hidden states are judged by what the layer added to those `before` it, and all else by its own size."""
    (hidden, wanted_hidden), *others = zip(tensors_in(found), tensors_in(wanted), strict=True)
    added = wanted_hidden - before if wanted_hidden.shape == before.shape else wanted_hidden
    return agree(hidden, wanted_hidden, added) and all(
        torch.equal(left, right) or (left.is_floating_point() and agree(left, right)) for left, right in others
    )


def same_values(left: Any, right: Tensor | None) -> bool:
    if not isinstance(left, Tensor) or right is None or left.numel() != right.numel():
        return False
    return left.shape[-1] == right.shape[-1] and torch.equal(as_rows(left), right)


def agree(found: Tensor, wanted: Tensor, scale: Tensor | None = None) -> bool:
    """Whether two results are the same up to float32 rounding, relative to `scale` or to their own size."""
    return bool((found - wanted).norm() <= TOLERANCE * (wanted if scale is None else scale).norm())
