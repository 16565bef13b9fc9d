"""What `refined` adds for routed experts. `methods/refined.py` then refits and solves them as it does any matrix.

An expert is refitted toward what it adds to the source's output, plus its share of the residual stream's error. Its
Hessians get a prior from tokens of the whole layer, so that a rarely chosen expert degrades smoothly.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayquant.methods.massive_activations import clipped_, input_limit, token_weights
from rayquant.methods.moe.hessians import ExpertObserver
from rayquant.methods.moe.rows import ExpertRows
from rayquant.methods.moe.tokens import TokensByExpert
from rayquant.methods.statistics import Statistics
from rayquant.methods.subsample import spread_indices
from rayquant.models.forward.experts import ExpertGroup

PRIOR_TOKENS = 1024
_HOST = torch.device("cpu")


def prior_sample(shard_gates: Sequence[Tensor], shard_shares: Sequence[float]) -> TokensByExpert:
    """Tokens that every expert gets, whatever their routing, each with a typical routing weight.

    A shard has the routing weights [tokens, k], and a share of all the calibration tokens.
    """
    typical_gates = torch.stack([gates.float().square().mean().sqrt() for gates in shard_gates]).cpu()
    tokens = []
    offset = 0
    for gates, share in zip(shard_gates, shard_shares, strict=True):
        tokens.append(offset + spread_indices(len(gates), math.ceil(share * PRIOR_TOKENS), _HOST))
        offset += len(gates)
    counts = torch.tensor(list(map(len, tokens)))
    return TokensByExpert.joined([(torch.cat(tokens), typical_gates.repeat_interleave(counts))])


def residual_error(source_outputs: Tensor, outputs: Tensor, gates: Tensor, gain: float) -> Tensor:
    """What the layer's output lacks, for a routing weight of 1. `error_share` gives one expert's part of it.

    A token's experts share the error by their squared routing weights, which moves them least. Both outputs are without
    the routed experts, whose sum is multiplied by `gain`, so a shared expert's error is part of it.
    """
    total_weight = gain * gates.float().square().sum(-1, keepdim=True).clamp(min=1e-12)
    return clipped_(source_outputs.float() - outputs).div_(total_weight)


def error_share(rows: ExpertRows) -> Tensor | None:
    return None if rows.residual_error is None else rows.residual_error * rows.gates.square()


@dataclass
class PairedObserver(ExpertObserver):
    layer_statistics: Statistics
    """Of the experts' input, over all tokens."""
    prior: ExpertRows
    """Of the `prior_sample`."""

    def __post_init__(self) -> None:
        self._source_activations = []
        self._token_weights = []
        priors = []
        for index, rows in self.routed.by_expert():
            prior = self._in_source(index, self.prior)
            limit = input_limit(prior)
            priors.append(Statistics.with_magnitude(prior.mul_(token_weights(prior, limit))))
            activations = self._in_source(index, rows)
            self._token_weights.append(token_weights(activations, limit))
            self._source_activations.append(activations.mul_(self._token_weights[index]))
        self._down_prior = Statistics.stack(priors)

    def gate_up(self) -> Statistics:
        statistics = Statistics.stack([self._gate_up_of(rows) for _, rows in self.routed.by_expert()])
        layer = self.layer_statistics
        prior_share = self.prior.gates.float().square().sum() / layer.tokens
        assert statistics.input_drift is not None and layer.input_drift is not None
        statistics.hessian.addcmul_(layer.hessian, prior_share)
        statistics.input_drift.addcmul_(layer.input_drift, prior_share)
        return statistics

    def down(self, solved: ExpertGroup, down_scales: Tensor) -> Statistics:
        each = []
        for index, rows in self.routed.by_expert():
            weights = self._token_weights[index]
            activations = solved.weighted_activations(index, rows.inputs, rows.gates).mul_(weights)
            source_activations = self._source_activations[index] / down_scales[index].to(rows.gates.dtype)
            error = error_share(rows)
            each.append(Statistics.of(activations, source_activations, None if error is None else error.mul_(weights)))
        statistics = Statistics.stack(each)
        statistics.hessian.add_(self._down_prior.divided(down_scales).hessian)
        return statistics

    def source_down(self) -> Statistics:
        own = Statistics.stack(list(map(Statistics.with_magnitude, self._source_activations)))
        return own + self._down_prior

    def wanted_outputs(self, index: int, rows: ExpertRows) -> Tensor:
        """What the expert should add to the layer's sum."""
        wanted = self.source.weighted_outputs(index, rows.source_inputs, rows.gates)
        share = error_share(rows)
        return wanted if share is None else wanted.add_(share)

    def _any_inputs(self) -> Tensor:
        return self.prior.inputs

    def _gate_up_of(self, rows: ExpertRows) -> Statistics:
        """In place, since these rows are a copy."""
        source_inputs = rows.source_inputs
        if self.input_scales is not None:
            source_inputs.div_(self.input_scales.to(rows.gates.dtype))
        return Statistics.of(rows.inputs.mul_(rows.gates), source_inputs.mul_(rows.gates))

    def _in_source(self, index: int, rows: ExpertRows) -> Tensor:
        return self.source.weighted_activations(index, rows.source_inputs, rows.gates)
