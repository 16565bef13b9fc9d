"""One attention sink among ordinary tokens must not decide what a refit does to those."""

from types import SimpleNamespace

import pytest
import torch
from outputs import distance
from torch.nn.functional import linear, relu

from rayquant.methods import refined
from rayquant.methods.massive_activations import clipped_, input_limit, token_weights
from rayquant.methods.moe.refined import PairedObserver, residual_error
from rayquant.methods.moe.rows import RoutedRows, TokenRows
from rayquant.methods.moe.tokens import TokensByExpert
from rayquant.methods.statistics import Statistics
from rayquant.models.forward.experts import ExpertGroup

TOKENS = 512
WIDTH = 32


@pytest.fixture(params=["inputs", "residual error"])
def case(request):
    """The first token is massive. The others need no correction, but for a little noise."""
    torch.manual_seed(0)
    weight = torch.randn(WIDTH, WIDTH) / WIDTH**0.5
    source_inputs = torch.randn(TOKENS, WIDTH).abs()
    inputs = source_inputs.clone()
    error = 0.01 * torch.randn(TOKENS, WIDTH)
    if request.param == "inputs":
        source_inputs[0] *= 1e4
        inputs[0] = source_inputs[0] * (1 + 0.1 * torch.randn(WIDTH))
    else:
        error[0] *= 1e5
    return SimpleNamespace(weight=weight, inputs=inputs, source_inputs=source_inputs, error=error)


def change_for_ordinary_tokens(case, statistics):
    refitted = refined.refit(case.weight[None], statistics)[0]
    return distance(linear(case.inputs[1:], refitted), linear(case.inputs[1:], case.weight))


def test_a_dense_linear_still_serves_the_ordinary_tokens(case):
    statistics = refined.residual_statistics(case.inputs, case.source_inputs, None, case.weight, case.error)
    assert change_for_ordinary_tokens(case, statistics) < 0.1
    assert statistics.hessian_diag.sum() < 4 * case.inputs[1:].square().sum()


def test_an_expert_still_serves_the_ordinary_tokens(case):
    gates = torch.ones(TOKENS)
    module = SimpleNamespace(has_gate=False, act_fn=relu)
    expert = ExpertGroup(module, [0], torch.eye(WIDTH)[None], case.weight[None])
    error = residual_error(case.error, torch.zeros_like(case.error), gates[:, None], gain=1.0)
    every_token = TokensByExpert(torch.arange(TOKENS), gates, [TOKENS])
    routed = RoutedRows(TokenRows(case.inputs, case.source_inputs, error), every_token)
    observer = PairedObserver(expert, routed, None, Statistics.of(case.inputs), routed.of(0))

    statistics = observer.down(expert, torch.ones(1, WIDTH))
    assert change_for_ordinary_tokens(case, statistics) < 0.1
    assert statistics.hessian_diag.sum() < 8 * case.inputs[1:].square().sum()


def test_ordinary_and_empty_rows_are_left_as_they_are():
    rows = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(0))
    assert (token_weights(rows, input_limit(rows)) == 1).all()
    assert torch.equal(clipped_(rows.clone()), rows)
    assert not clipped_(torch.zeros(4, WIDTH)).any()


def test_float16_rows_may_have_a_norm_beyond_float16():
    rows = torch.ones(TOKENS, WIDTH, dtype=torch.float16)
    rows[0] = 60000
    weights = token_weights(rows, input_limit(rows))
    assert 0 < weights[0] < 1e-3
