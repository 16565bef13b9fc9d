"""Which tokens an expert is calibrated on. The activations that are passed on never depend on this."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rayquant.actors.messages import Quota, RoutedCounts
from rayquant.methods.sampling import spread_indices
from rayquant.models.forward.partial import ShardRun

_HOST = torch.device("cpu")


class Choices(NamedTuple):
    """What a router chose for one shard's tokens."""

    experts: Tensor
    """[tokens, k]"""
    gates: Tensor
    """[tokens, k]: the routing weights."""
    wider: Tensor | None = None
    """[tokens, more than k]: the experts that it would choose with a larger top-k."""

    @classmethod
    def of(cls, run: ShardRun, top_k: int | None) -> "Choices":
        """No `top_k` stands for the model's own."""
        experts = run.layer.structure.experts
        assert experts
        call = run.expert_call()
        is_wider = top_k is not None and experts.top_k < top_k < experts.count
        wider = run.expert_call_with(top_k).chosen if top_k and is_wider else None
        return cls(call.chosen, call.gates.float(), wider)


@dataclass(frozen=True)
class _TokensByExpert:
    tokens: Tensor
    """Each expert's in ascending order, one expert after another."""
    gates: Tensor
    starts: list[int]

    @classmethod
    def sorted(cls, chosen: Tensor, gates: Tensor, experts: int) -> "_TokensByExpert":
        """Choices of the expert number `experts` are left out."""
        slots = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=experts)[:experts].tolist()
        slots = slots[: sum(counts)]
        tokens = slots // chosen.shape[1]
        return cls(tokens.cpu(), gates.flatten()[slots].cpu(), [0, *accumulate(counts)])

    def of(self, expert: int) -> tuple[Tensor, Tensor]:
        span = slice(self.starts[expert], self.starts[expert + 1])
        return self.tokens[span], self.gates[span]


@dataclass(frozen=True)
class Routing:
    """A lane's tokens, on the host. Beside its own, an expert may be lent some that the model sends elsewhere."""

    own: _TokensByExpert
    wider: _TokensByExpert | None
    """The choices of a larger top-k that are not the model's own."""
    lends_all: bool
    weakest_gates: Tensor
    """A lent token counts as it would if the expert had been its last choice."""

    @classmethod
    def of(cls, shards: Sequence[Choices], experts: int, lends_all: bool) -> "Routing":
        chosen = torch.cat([shard.experts for shard in shards])
        gates = torch.cat([shard.gates for shard in shards])
        weakest_gates = gates.amin(-1)
        lent = None
        if wider_choices := [shard.wider for shard in shards if shard.wider is not None]:
            wider = torch.cat(wider_choices)
            is_own = (wider[:, :, None] == chosen[:, None]).any(-1)
            lent_gates = weakest_gates[:, None].expand_as(wider)
            lent = _TokensByExpert.sorted(wider.masked_fill(is_own, experts), lent_gates, experts)
        return cls(_TokensByExpert.sorted(chosen, gates, experts), lent, lends_all, weakest_gates.cpu())

    def counts(self) -> RoutedCounts:
        experts = range(len(self.own.starts) - 1)
        own = [len(self.own.of(expert)[0]) for expert in experts]
        return RoutedCounts(own, [len(self._lent_to(expert)[0]) for expert in experts])

    def sample(self, expert: int, own: Quota, lent: Quota) -> tuple[Tensor, Tensor]:
        """This lane's part of the expert's sample: tokens in ascending order, and their routing weights."""
        tokens, gates = _kept(*self.own.of(expert), own)
        if not lent.kept:
            return tokens, gates
        lent_tokens, lent_gates = _kept(*self._lent_to(expert), lent)
        # Merged, so that the order of all lanes' rows does not depend on where the lanes end.
        tokens, order = torch.cat([tokens, lent_tokens]).sort(stable=True)
        return tokens, torch.cat([gates, lent_gates])[order]

    def _lent_to(self, expert: int) -> tuple[Tensor, Tensor]:
        if self.wider:
            return self.wider.of(expert)
        own_tokens, own_gates = self.own.of(expert)
        if not self.lends_all:
            return own_tokens[:0], own_gates[:0]
        is_lent = torch.ones(len(self.weakest_gates), dtype=torch.bool).index_fill_(0, own_tokens, False)
        return is_lent.nonzero()[:, 0], self.weakest_gates[is_lent]


def _kept(tokens: Tensor, gates: Tensor, quota: Quota) -> tuple[Tensor, Tensor]:
    """The sample is spread over the expert's tokens of all lanes, wherever in the data those are."""
    if quota.kept == quota.total:
        return tokens, gates
    places = spread_indices(quota.total, quota.kept, _HOST) - quota.before
    places = places[(places >= 0) & (places < len(tokens))]
    return tokens[places], gates[places]
