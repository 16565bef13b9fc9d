"""The few modules that are swapped for equivalents with a common interface. All else runs as its family wrote it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rayquant.models.forward.experts import ExpertGroup, call_experts


class InputMajorLinear(nn.Linear):
    """Stands for GPT-2's `Conv1D`, whose float weight is stored as [in, out]."""

    @classmethod
    def of(cls, conv: Any) -> nn.Module:
        columns, rows = conv.weight.shape
        return cls(columns, rows, device="meta", dtype=conv.weight.dtype)


class Llama4Experts(nn.Module):
    """Llama 4's own runs every token through every expert, scaled by a score that is mostly zero."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.gate_up_proj = original.gate_up_proj
        self.down_proj = original.down_proj
        self.act_fn = original.act_fn
        self.has_gate = True
        self.has_bias = False
        self.is_transposed = True
        self.is_concatenated = True
        self.weights_inputs = True

    def forward(self, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        group = ExpertGroup.from_stacks(self, range(len(self.down_proj)), self.get_parameter)
        return call_experts([group], hidden, chosen, gates)

    def _apply_gate(self, projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, -1)
        return torch.mul(up, self.act_fn(gate))


class Llama4Block(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.experts = Llama4Experts(original.experts)
        self.router = original.router
        self.shared_expert = original.shared_expert

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.flatten(0, -2)
        scores, logits = self.router(hidden)
        chosen = logits.topk(self.router.top_k).indices
        return self.experts(hidden, chosen, scores.gather(1, chosen)) + self.shared_expert(hidden), logits


def adapt(layers: nn.Module) -> None:
    for parent in list(layers.modules()):
        for name, module in list(parent.named_children()):
            if type(module) is Conv1D:
                setattr(parent, name, InputMajorLinear.of(module))
            elif type(module).__name__ == "Llama4TextMoe":
                setattr(parent, name, Llama4Block(module))
