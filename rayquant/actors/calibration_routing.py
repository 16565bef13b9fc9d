"""Which tokens an expert is calibrated on. The activations that are passed on never depend on this."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from rayquant.methods.sampling import spread_indices
from rayquant.models.experts import ExpertCall
from rayquant.models.layer_run import ShardRun

_NO_EXPERT = -1


@dataclass(frozen=True)
class Routing:
    """One shard's tokens. Beside its own, an expert may be lent some that the model sends elsewhere."""

    own: ExpertCall
    wider: ExpertCall | None = None
    """The router's choices with a larger top-k."""
    lends_all: bool = False

    @classmethod
    def of(cls, run: ShardRun, top_k: int | None) -> "Routing":
        """No `top_k` stands for the model's own."""
        experts, own = run.layer.structure.experts, run.expert_call()
        assert experts
        if top_k is None or top_k <= experts.top_k:
            return cls(own)
        if top_k >= experts.count:
            return cls(own, lends_all=True)
        wider = run.expert_call_with(top_k)
        return cls(own, ExpertCall(own.hidden, wider.chosen, wider.gates))

    def count(self, expert: int) -> int:
        return len(self.own.routed_to(expert)[0]) + len(self._lent_to(expert))

    def sample(self, expert: int, cap: int) -> tuple[Tensor, Tensor]:
        """At most `cap` tokens and their routing weights. The expert's own come first."""
        (tokens, gates), lent = self.own.routed_to(expert), self._lent_to(expert)
        if len(tokens) <= cap and not len(lent):
            return tokens, gates
        kept = spread_indices(len(tokens), cap, tokens.device)
        lent = lent[spread_indices(len(lent), cap - len(kept), lent.device)]
        return torch.cat([tokens[kept], lent]), torch.cat([gates[kept], self._weakest_gates[lent]])

    def _lent_to(self, expert: int) -> Tensor:
        own = self.own.routed_to(expert)[0]
        if self.wider:
            return self._lent.routed_to(expert)[0]
        if not self.lends_all:
            return own[:0]
        # Sorted out, since selecting by a mask would wait for the device.
        is_own = own.new_zeros(len(self.own.hidden), dtype=torch.uint8).index_fill_(0, own, 1)
        return is_own.argsort(stable=True)[: len(is_own) - self._distinct_tokens.get(expert, 0)]

    @cached_property
    def _lent(self) -> ExpertCall:
        """The wider choices that are not the model's own."""
        assert self.wider
        is_own = (self.wider.chosen[:, :, None] == self.own.chosen[:, None]).any(-1)
        return replace(self.wider, chosen=self.wider.chosen.masked_fill(is_own, _NO_EXPERT))

    @cached_property
    def _distinct_tokens(self) -> dict[int, int]:
        """By expert. A router that goes by a table may name one twice for a token."""
        chosen = self.own.chosen.sort(-1).values
        is_new = chosen.diff(prepend=chosen[:, :1] - 1) != 0
        return dict(enumerate(chosen[is_new].bincount().tolist()))

    @cached_property
    def _weakest_gates(self) -> Tensor:
        """A lent token counts as it would if the expert had been its last choice."""
        return self.own.gates.float().amin(-1)
