"""Finding the linears that make attention's queries or keys, whatever they are called."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rayquant.models.discovery.probe import Probe, same_tensors
from rayquant.models.forward.patching import forwards_replaced
from rayquant.models.structure import Linear

_SOFTMAXES = (torch.softmax, Tensor.softmax, nn.functional.softmax)


def with_softmax_role(probe: Probe, linear: Linear) -> Linear:
    """A linear feeds a softmax if other weights in it change the attention scores of the block that holds it."""
    block = probe.layer.get_submodule(linear.name.rpartition(".")[0])
    scores = _score_inputs(probe, block, {})
    if not scores:
        return linear
    negated = {linear.key: -probe.layer.get_parameter(linear.key)}
    return replace(linear, feeds_softmax=not same_tensors(scores, _score_inputs(probe, block, negated)))


def _score_inputs(probe: Probe, block: nn.Module, changes: dict[str, Tensor]) -> list[Tensor]:
    watch = _ScoreWatch()
    forward = block.forward

    def watched(*args: Any, **kwargs: Any) -> Any:
        with watch:
            return forward(*args, **kwargs)

    with forwards_replaced({block: watched}):
        probe.state(changes)
    return watch.inputs


class _ScoreWatch(TorchFunctionMode):
    """Records attention's scores, or the queries and keys that a fused kernel makes them from."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = (*args, *kwargs.values())
        if func is nn.functional.scaled_dot_product_attention:
            self.inputs += [operand.clone() for operand in operands[:2]]
        elif func in _SOFTMAXES and operands[0].ndim > 2:
            self.inputs.append(operands[0].clone())
        return func(*args, **kwargs)
