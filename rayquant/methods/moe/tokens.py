"""Which tokens an expert is calibrated on. The activations that are passed on never depend on this."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rayquant.methods.subsample import spread_indices

_HOST = torch.device("cpu")
# Fewer tokens than this cost little, and their Hessian needs them all.
_LEAST_THINNED_TOKENS = 1024


class RouterChoices(NamedTuple):
    """For one shard's tokens."""

    experts: Tensor
    """[tokens, k]"""
    gates: Tensor
    """[tokens, k]: the routing weights."""
    wider: Tensor | None = None
    """[tokens, more than k]: the experts that a larger top-k would choose."""


class RoutedCounts(NamedTuple):
    """For each expert, the tokens that the model sends to it, and the extra ones that it gets only for calibration."""

    own: list[int]
    extra: list[int]


class Quota(NamedTuple):
    """An expert has `total` tokens, of which `kept` are used, and `before` are in earlier shard groups."""

    before: int
    total: int
    kept: int


class Selection(NamedTuple):
    """Which of a shard group's tokens some experts are calibrated on."""

    experts: range
    own: Sequence[Quota]
    extra: Sequence[Quota]


@dataclass(frozen=True)
class TokensByExpert:
    tokens: Tensor
    """Each expert's in ascending order, one expert after another."""
    gates: Tensor
    counts: list[int]

    @classmethod
    def sorted(cls, chosen: Tensor, gates: Tensor, experts: int) -> "TokensByExpert":
        """On the host, from [tokens, k]. Choices of the expert number `experts` are left out."""
        slots = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=experts)[:experts].tolist()
        slots = slots[: sum(counts)]
        tokens = slots // chosen.shape[1]
        return cls(tokens.cpu(), gates.flatten()[slots].cpu(), counts)

    @classmethod
    def joined(cls, runs: Sequence[tuple[Tensor, Tensor]]) -> "TokensByExpert":
        """From each expert's tokens and routing weights."""
        tokens, gates = zip(*runs, strict=True)
        return cls(torch.cat(tokens), torch.cat(gates), list(map(len, tokens)))

    @property
    def bounds(self) -> list[int]:
        return list(accumulate(self.counts, initial=0))

    def of(self, index: int) -> tuple[Tensor, Tensor]:
        start = sum(self.counts[:index])
        run = slice(start, start + self.counts[index])
        return self.tokens[run], self.gates[run]


@dataclass(frozen=True)
class Routing:
    """Where a shard group's tokens go, on the host."""

    own: TokensByExpert
    wider: TokensByExpert | None
    """The choices of a larger top-k that are not the model's own."""
    all_experts: bool
    """Whether every expert is calibrated on every token."""
    weakest_gates: Tensor
    """An extra token counts as it would if the expert had been its last choice."""

    @classmethod
    def of(cls, shards: Sequence[RouterChoices], experts: int, all_experts: bool) -> "Routing":
        chosen = torch.cat([shard.experts for shard in shards])
        gates = torch.cat([shard.gates for shard in shards])
        weakest_gates = gates.amin(-1)
        extra = None
        if wider_choices := [shard.wider for shard in shards if shard.wider is not None]:
            wider = torch.cat(wider_choices)
            is_own = (wider[:, :, None] == chosen[:, None]).any(-1)
            extra_gates = weakest_gates[:, None].expand_as(wider)
            extra = TokensByExpert.sorted(wider.masked_fill(is_own, experts), extra_gates, experts)
        return cls(TokensByExpert.sorted(chosen, gates, experts), extra, all_experts, weakest_gates.cpu())

    def counts(self) -> RoutedCounts:
        experts = range(len(self.own.counts))
        return RoutedCounts(self.own.counts, [len(self._extra(expert)[0]) for expert in experts])

    def sample(self, selection: Selection) -> TokensByExpert:
        return TokensByExpert.joined(list(map(self._sample, selection.experts, selection.own, selection.extra)))

    def _sample(self, expert: int, own: Quota, extra: Quota) -> tuple[Tensor, Tensor]:
        tokens, gates = _kept(*self.own.of(expert), own)
        if not extra.kept:
            return tokens, gates
        extra_tokens, extra_gates = _kept(*self._extra(expert), extra)
        # Merged, so that the order of an expert's rows does not depend on where the shard groups end.
        tokens, order = torch.cat([tokens, extra_tokens]).sort(stable=True)
        return tokens, torch.cat([gates, extra_gates])[order]

    def _extra(self, expert: int) -> tuple[Tensor, Tensor]:
        if self.wider:
            return self.wider.of(expert)
        own_tokens, own_gates = self.own.of(expert)
        if not self.all_experts:
            return own_tokens[:0], own_gates[:0]
        is_extra = torch.ones(len(self.weakest_gates), dtype=torch.bool).index_fill_(0, own_tokens, False)
        return is_extra.nonzero()[:, 0], self.weakest_gates[is_extra]


def select(counts: Sequence[RoutedCounts], experts: range, cap: int) -> list[Selection]:
    """For each shard group. An expert keeps all its own tokens up to the `cap`, and extra ones fill what is left."""
    own_quotas = []
    extra_quotas = []
    for expert in experts:
        own = _quotas([shards.own[expert] for shards in counts], cap)
        own_quotas.append(own)
        extra_quotas.append(_quotas([shards.extra[expert] for shards in counts], cap - own[0].kept))
    by_shard_group = zip(zip(*own_quotas, strict=True), zip(*extra_quotas, strict=True), strict=True)
    return [Selection(experts, own, extra) for own, extra in by_shard_group]


def importance_sample(tokens: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """Fewer of an expert's tokens, with routing weights that give the same Hessian on average.

    A token counts by its squared routing weight. Those below the mean are kept in proportion to that, and then count as
    the mean does.
    """
    weights = gates.double().square()
    mean = weights.mean()
    if len(tokens) < _LEAST_THINNED_TOKENS or not mean > 0:
        return tokens, gates
    kept_so_far = (weights / mean).clamp_(max=1).cumsum(0).round_()
    is_kept = kept_so_far.diff(prepend=kept_so_far.new_zeros(1)) > 0
    return tokens[is_kept], gates[is_kept].clamp_(min=float(mean.sqrt()))


def _quotas(counts: Sequence[int], cap: int) -> list[Quota]:
    total = sum(counts)
    return [Quota(before, total, min(total, cap)) for before in accumulate(counts[:-1], initial=0)]


def _kept(tokens: Tensor, gates: Tensor, quota: Quota) -> tuple[Tensor, Tensor]:
    """The sample is spread over all the expert's tokens, wherever in the data those are."""
    if quota.kept == quota.total:
        return tokens, gates
    places = spread_indices(quota.total, quota.kept, _HOST) - quota.before
    places = places[(places >= 0) & (places < len(tokens))]
    return tokens[places], gates[places]
