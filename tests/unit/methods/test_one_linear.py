"""The methods' formulas, on one linear."""

import pytest
import torch
from outputs import distance

from rayquant.kernels.quantizers.registry import quantizer_of
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods import awq, refined, training
from rayquant.methods.base import Problem
from rayquant.methods.rtn import round_to_nearest
from rayquant.methods.statistics import Statistics

SCHEME = Scheme(4, 32, True)


@pytest.fixture
def linear():
    """A weight, and inputs with outlier channels and one that is always zero."""
    torch.manual_seed(0)
    inputs = torch.randn(900, 128) * (1 + 20 * (torch.rand(128) < 0.05))
    inputs[:, 5] = 0
    return torch.randn(96, 128), inputs


def output_error(weight, inputs, scales):
    rounded = round_to_nearest(weight * scales, SCHEME).dequantize(torch.float32) / scales
    return (inputs @ (rounded - weight).T).square().sum()


def test_awq_scores_from_the_gram_matrix_what_running_the_data_would(linear):
    weight, inputs = linear
    candidates = awq.candidate_scales(weight, inputs.abs().sum(0), lambda values: values, quantizer_of(SCHEME))
    assert candidates.shape == (40, 128)
    assert (candidates[0] == 1).all()
    wanted = torch.stack([output_error(weight, inputs, scales) for scales in candidates])
    assert torch.allclose(
        awq.output_errors(weight, inputs.T @ inputs, candidates, quantizer_of(SCHEME)), wanted, rtol=1e-3
    )


@pytest.mark.parametrize("method", [awq, refined])
def test_channel_scales_are_finite_and_beat_no_scaling(linear, method):
    weight, inputs = linear
    (scales,) = method.channel_scales(
        Problem(weight[None], Statistics.with_magnitude(inputs), SCHEME, 0.1), lambda values: values
    )
    assert scales.isfinite().all()
    assert output_error(weight, inputs, scales) < 0.7 * output_error(weight, inputs, 1)


def test_awq_clips_all_but_queries_and_keys(linear):
    weight, inputs = linear
    solved = awq.solve(Problem(weight[None], Statistics.of(inputs), SCHEME, 0.1, torch.arange(96) < 64)).weight[0]
    plain = round_to_nearest(weight, SCHEME)
    assert torch.equal(solved.scales[:64], plain.scales[:64])
    assert (solved.scales[64:] < plain.scales[64:]).float().mean() > 0.3


def test_refit_undoes_a_systematic_drift(linear):
    weight, source = linear
    ours = 0.8 * source
    lost = 0.1 * source[:, :96]
    refitted = refined.refit(weight[None], Statistics.of(ours, source, lost))[0]
    wanted = source @ weight.T + lost
    assert distance(ours @ refitted.T, wanted) < 0.6 * distance(ours @ weight.T, wanted)


def test_training_keeps_the_state_that_is_best_on_held_out_rows(linear):
    weight, inputs = linear
    start = round_to_nearest(weight, SCHEME)

    def loss(rows, target):
        return lambda values: (rows @ (values[0] - target).T).square().sum()

    batches = [loss(rows, weight) for rows in inputs[:800].split(100)]
    held_out = loss(inputs[800:], weight)
    (trained,) = training.train([start], [SCHEME], batches, [held_out], seed=0)
    assert held_out([trained.dequantize(torch.float32)]) < 0.97 * held_out([start.dequantize(torch.float32)])
    (kept,) = training.train([start], [SCHEME], batches, [loss(inputs[800:], start.dequantize(torch.float32))], seed=0)
    assert kept is start
