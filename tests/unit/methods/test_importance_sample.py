"""Solving an expert on fewer tokens, chosen by their routing weights."""

import torch
from outputs import distance

from rayquant.methods.moe.rows import RoutedRows, TokenRows
from rayquant.methods.moe.tokens import TokensByExpert, importance_sample

HOST = torch.device("cpu")


def skewed_gates(count):
    return torch.randn(count, generator=torch.Generator().manual_seed(0)).mul(0.6).exp() / 8


def test_it_keeps_the_heavy_tokens_and_the_hessian():
    gates = skewed_gates(8000)
    # Light tokens differ from heavy ones, so that merely dropping them would show.
    inputs = torch.stack([torch.ones_like(gates), 0.1 / gates], 1)
    tokens, raised = importance_sample(torch.arange(8000), gates)
    assert len(tokens) < 0.65 * 8000
    assert torch.isin(gates.topk(1000).indices, tokens).all()
    every, kept = inputs * gates[:, None], inputs[tokens] * raised[:, None]
    assert distance(kept.T @ kept, every.T @ every) < 0.01


def test_few_tokens_and_equal_weights_are_all_kept():
    for gates in (skewed_gates(1000), torch.full([5000], 0.1), torch.zeros(5000), torch.zeros(0)):
        tokens, raised = importance_sample(torch.arange(len(gates)), gates)
        assert len(tokens) == len(gates)
        assert torch.allclose(raised, gates)


def test_the_sample_does_not_depend_on_where_the_shard_groups_end():
    gates = skewed_gates(3000)
    inputs = torch.arange(3000.0)[:, None]

    def sampled(groups):
        parts = [
            RoutedRows(TokenRows(rows), TokensByExpert(torch.arange(len(rows)), own_gates, [len(rows)]))
            for rows, own_gates in zip(inputs.chunk(groups), gates.chunk(groups), strict=True)
        ]
        rows = RoutedRows.gathered(parts, HOST, by_importance=True).of(0)
        return torch.cat([rows.inputs, rows.gates], 1)

    assert len(sampled(1)) < 2000
    assert torch.equal(sampled(1), sampled(7))
