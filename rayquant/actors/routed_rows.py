"""The calibration rows of one group of experts, as they travel from the lanes to the group's task."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from rayquant.methods.sampling import spread_indices
from rayquant.models.experts import ExpertCall
from rayquant.models.layer_run import joined


@dataclass(frozen=True)
class RoutedRows:
    """A token is held once, however many of the group's experts it goes to. A slot is one token for one expert."""

    inputs: Tensor
    """[tokens, H]"""
    slot_tokens: Tensor
    slot_experts: Tensor
    slot_gates: Tensor

    @classmethod
    def cut(cls, call: ExpertCall, group: range, most_per_expert: int) -> "RoutedRows":
        tokens, experts, gates = [], [], []
        for expert in group:
            routed, weights = call.routed_to(expert)
            kept = spread_indices(len(routed), most_per_expert, routed.device)
            tokens.append(routed[kept])
            experts.append(torch.full_like(kept, expert))
            gates.append(weights[kept])
        distinct, slot_tokens = torch.cat(tokens).unique(return_inverse=True)
        return cls(call.hidden.index_select(0, distinct), slot_tokens, torch.cat(experts), torch.cat(gates))

    @classmethod
    def join(cls, parts: Sequence["RoutedRows"]) -> "RoutedRows":
        offsets = accumulate((len(part.inputs) for part in parts), initial=0)
        return cls(
            joined([part.inputs for part in parts]),
            joined([part.slot_tokens + offset for part, offset in zip(parts, offsets, strict=False)]),
            joined([part.slot_experts for part in parts]),
            joined([part.slot_gates for part in parts]),
        )

    def of(self, expert: int) -> tuple[Tensor, Tensor]:
        """The expert's inputs [rows, H], in the order of the shards, and their routing weights [rows, 1]."""
        slots = (self.slot_experts == expert).nonzero().flatten()
        return self.inputs.index_select(0, self.slot_tokens[slots]), self.slot_gates[slots, None].to(self.inputs.dtype)
