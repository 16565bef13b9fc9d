"""Routed experts that stay packed, inside their family's own module, which supplies the activation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rayquant.models.forward.experts import ExpertGroup, call_experts


class _LinearGroup(ExpertGroup):
    def project_gate_up(self, index: int, inputs: Tensor) -> Tensor:
        *firsts, _ = self.module.packed[index]
        return torch.cat([projection(inputs) for projection in firsts], -1)

    def project_down(self, index: int, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.module.packed[index][-1](inputs)
        return outputs


def install_experts(module: nn.Module, experts: Sequence[Sequence[nn.Module]]) -> None:
    """`experts` holds each one's linears: gate if there is one, up, and down."""
    for name, _ in list(module.named_parameters()):
        delattr(module, name)
    module.packed = nn.ModuleList(map(nn.ModuleList, experts))
    module.__class__ = type(f"Packed{type(module).__name__}", (type(module),), {"forward": _forward})


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    nothing = torch.empty(0)
    return call_experts([_LinearGroup(module, range(len(module.packed)), nothing, nothing)], *args, **kwargs)
