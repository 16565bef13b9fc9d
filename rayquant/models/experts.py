"""Routed experts outside their module, a few at a time. The family's own code supplies the activation."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rayquant.errors import RayquantError
from rayquant.kernels.int8 import rounded_tokens
from rayquant.models.patching import as_rows
from rayquant.models.structure import Experts

_STACKS = {f"{name}_proj{suffix}" for name in ("gate_up", "up", "down") for suffix in ("", "_bias")}


@dataclass(frozen=True)
class ExpertCall:
    """What a layer passes to its experts."""

    hidden: Tensor
    """[tokens, H]"""
    chosen: Tensor
    """[tokens, k]"""
    gates: Tensor
    """[tokens, k]: the routing weights."""

    def routed_to(self, expert: int) -> tuple[Tensor, Tensor]:
        """The expert's tokens in ascending order, and their routing weights."""
        tokens, gates, bounds = self._by_expert
        span = slice(*bounds[expert : expert + 2]) if expert + 1 < len(bounds) else slice(0)
        return tokens[span], gates[span]

    @cached_property
    def _by_expert(self) -> tuple[Tensor, Tensor, list[int]]:
        slots = self.chosen.flatten().argsort(stable=True)
        bounds = [0, *self.chosen.flatten().bincount().cumsum(0).tolist()]
        return slots // self.chosen.shape[1], self.gates.flatten()[slots].float(), bounds


@dataclass(frozen=True)
class ExpertGroup:
    """Some experts' weights in one layout, whatever their family's: a row for each output, and gate before up."""

    module: Any
    ids: Sequence[int]
    first: Tensor
    """[E, 2I, H], or [E, I, H] without a gate."""
    down: Tensor
    """[E, H, I]"""
    first_bias: Tensor | None = None
    down_bias: Tensor | None = None
    rounds_inputs: bool = False
    """Whether each projection takes int8 activations."""

    @classmethod
    def from_stacks(cls, module: Any, ids: Sequence[int], read: Callable[[str], Tensor]) -> "ExpertGroup":
        """From the module's own layout. `read` gives these experts' slices of the parameter with that name."""
        name = "gate_up_proj" if module.has_gate else "up_proj"
        first, down = read(name), read("down_proj")
        first_bias, down_bias = (read(f"{name}_bias"), read("down_proj_bias")) if module.has_bias else (None, None)
        if module.is_transposed:
            first, down = first.mT.contiguous(), down.mT.contiguous()
        if module.has_gate and not module.is_concatenated:
            first = _gate_before_up(first)
            first_bias = None if first_bias is None else _gate_before_up(first_bias)
        return cls(module, ids, first, down, first_bias, down_bias)

    def project_first(self, index: int, inputs: Tensor) -> Tensor:
        inputs = rounded_tokens(inputs) if self.rounds_inputs else inputs
        return linear(inputs, self.first[index], None if self.first_bias is None else self.first_bias[index])

    def project_down(self, index: int, inputs: Tensor) -> Tensor:
        inputs = rounded_tokens(inputs) if self.rounds_inputs else inputs
        return linear(inputs, self.down[index], None if self.down_bias is None else self.down_bias[index])

    def activations(self, index: int, inputs: Tensor) -> Tensor:
        """The input of the down projection of this group's `index`-th expert."""
        projected = self.project_first(index, inputs)
        if self.module.has_gate and not self.module.is_concatenated:
            projected = torch.stack(projected.chunk(2, -1), -1).flatten(-2)
        activate = self.module._apply_gate if self.module.has_gate else self.module.act_fn
        activated: Tensor = activate(projected)
        return activated

    def outputs(self, index: int, inputs: Tensor) -> Tensor:
        return self.project_down(index, self.activations(index, inputs))

    def weighted_activations(self, index: int, inputs: Tensor, gates: Tensor) -> Tensor:
        """As they count towards the layer's sum, for routing weights [rows, 1]."""
        if self._weights_inputs:
            return self.activations(index, (inputs * gates).to(inputs.dtype))
        return self.activations(index, inputs).mul_(gates)

    def weighted_outputs(self, index: int, inputs: Tensor, gates: Tensor) -> Tensor:
        """What the expert adds to the layer's sum, in float32."""
        if self._weights_inputs:
            return self.outputs(index, (inputs * gates).to(inputs.dtype)).float()
        return self.outputs(index, inputs).float() * gates

    @property
    def _weights_inputs(self) -> bool:
        return getattr(self.module, "weights_inputs", False)

    def select(self, index: int) -> "ExpertGroup":
        one = slice(index, index + 1)
        stacks: dict[str, Any] = {name: value[one] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, ids=self.ids[one], **stacks)

    def rescaled(self, input_scales: Tensor | None, down_scales: Tensor) -> "ExpertGroup":
        """In float32, for inputs divided by `input_scales` [H], and with `down_scales` [E, I] moved from up to down."""
        divisors = torch.cat([torch.ones_like(down_scales), down_scales], -1) if self.module.has_gate else down_scales
        first = self.first.to(torch.float32, copy=True).div_(divisors[..., None])
        down = self.down.to(torch.float32, copy=True).mul_(down_scales[:, None])
        bias = None if self.first_bias is None else (self.first_bias / divisors).to(self.first_bias.dtype)
        return replace(
            self, first=first if input_scales is None else first.mul_(input_scales), down=down, first_bias=bias
        )


def expert_sums(calls: Sequence[ExpertCall], groups: Iterable[ExpertGroup]) -> list[Tensor]:
    """Each call's result, summed in float32 in the order of the experts. Only one group is held at a time."""
    sums = [torch.zeros_like(call.hidden, dtype=torch.float32) for call in calls]
    for group in groups:
        for call, total in zip(calls, sums, strict=True):
            for index, expert in enumerate(group.ids):
                tokens, gates = call.routed_to(expert)
                if len(tokens):
                    inputs = call.hidden.index_select(0, tokens)
                    total.index_add_(0, tokens, group.weighted_outputs(index, inputs, gates[:, None]))
    return sums


def call_experts(groups: Iterable[ExpertGroup], /, *args: Any, **kwargs: Any) -> Tensor:
    """In place of an experts module's own forward pass."""
    hidden, chosen, gates = (*args, *kwargs.values())[:3]
    (total,) = expert_sums([ExpertCall(*map(as_rows, (hidden, chosen, gates)))], groups)
    return total.to(hidden.dtype).view(hidden.shape)


def find_experts(layer: nn.Module) -> Experts | None:
    """The layer's module with transformers' common experts interface, if it has one."""
    for name, module in layer.named_modules():
        if "has_gate" in vars(module):
            if others := sorted(module.state_dict().keys() - _STACKS):
                raise RayquantError(f"its experts have more than projections and biases: {others[0]}")
            down = module.get_parameter("down_proj")
            count, hidden, width = (down.mT if module.is_transposed else down).shape
            return Experts(name, count, hidden, width, gated=bool(module.has_gate))
    return None


def _gate_before_up(interleaved: Tensor) -> Tensor:
    return torch.cat([interleaved[:, 0::2], interleaved[:, 1::2]], 1)
