import pytest
import tiny
import torch
from outputs import distance, float_model, float_tensors, load_strictly, report_of, tensors_of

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


@pytest.mark.parametrize("family", ["llama", "mixtral", "granitemoe", "gpt_oss"])
def test_every_calibrated_method_beats_plain_rounding(quantize, models, family):
    source, ids = models(family), tiny.probe_ids()
    wanted = load_strictly(source)(ids).logits
    errors = {
        method: distance(float_model(quantize(source, method, method=method, bits=3))(ids).logits, wanted)
        for method in ("rtn", "awq", "gptq", "refined", "tuned")
    }
    assert max(errors["awq"], errors["gptq"]) < errors["rtn"]
    assert max(errors["refined"], errors["tuned"]) < 0.8 * errors["rtn"]


@pytest.mark.parametrize("method", ["awq", "gptq", "refined", "tuned"])
def test_idle_experts_get_finite_codes_and_are_reported(quantize, tmp_path, method):
    source = tiny.save_model("mixtral", tmp_path / "top1", num_experts_per_tok=1)
    rows = [[5, 6, 7, 8]] * (2 if method == "tuned" else 1)
    out = quantize(source, method=method, calibration=tiny.save_rows(tmp_path / "few.jsonl", rows))
    experts = [row for row in report_of(out) if row["expert"] is not None]
    assert len(experts) == 2 * 8 * 3
    assert sum(row["tokens"] for row in experts) == 2 * 4 * 3
    before, after = tensors_of(source), float_tensors(out)
    assert all(tensor.isfinite().all() for tensor in after.values())
    if method in ("awq", "gptq"):
        assert all(row["fallback"] == f"plain rounding: {row['tokens']} tokens, under 32" for row in experts)
        key = "model.layers.1.block_sparse_moe.experts.3.w2.weight"
        assert torch.equal(after[key], round_to_nearest(before[key].float(), SCHEME).dequantize(torch.float32))


def test_the_threshold_can_be_a_share_and_the_cap_is_reported(quantize, models):
    out = quantize(models("mixtral"), method="gptq", min_expert_tokens="25%", max_expert_tokens=500)
    least = 0.25 * sum(map(len, tiny.random_rows()))
    experts = [row for row in report_of(out) if row["expert"] is not None]
    assert {bool(row["fallback"]) for row in experts} == {True, False}
    assert all(bool(row["fallback"]) == (row["tokens"] < least) for row in experts)
    assert all(row["kept_tokens"] == min(500, row["tokens"]) for row in experts)
    assert any(row["tokens"] > 1000 for row in experts)


@pytest.mark.parametrize("method", ["awq", "gptq", "refined"])
def test_one_repeated_token(quantize, models, tmp_path, method):
    rows = tiny.save_rows(tmp_path / "same.jsonl", [[9] * 64] * 4)
    out = quantize(models("mixtral"), method=method, calibration=rows, damping=0)
    assert (
        distance(float_model(out)(tiny.probe_ids()).logits, load_strictly(models("mixtral"))(tiny.probe_ids()).logits)
        < 0.7
    )
    if method == "gptq":
        assert all(row["fallback"].startswith(("more damping", "plain rounding")) for row in report_of(out))


@pytest.mark.parametrize("method", ["awq", "refined"])
def test_extreme_norm_weights(quantize, tmp_path, method):
    """A zero, and an entry that takes activations past float16's range, in a format with float16 scales."""
    source = tiny.save_model("mixtral", tmp_path / "source")

    def spoil(tensors):
        tensors["model.layers.0.input_layernorm.weight"][7] = 0
        tensors["model.layers.0.post_attention_layernorm.weight"][9] = 1e5

    tiny.edit_tensors(source, spoil)
    tensors = tensors_of(quantize(source, method=method, format="gptq"))
    assert all(tensor.float().isfinite().all() for tensor in tensors.values())
    assert all((tensor > 0).all() for key, tensor in tensors.items() if key.endswith("scales"))
    assert tensors["model.layers.0.input_layernorm.weight"].dtype == torch.bfloat16


def test_awq_gives_different_layers_to_different_actors(quantize, models):
    report = report_of(quantize(models("llama"), method="awq", workers=2))
    assert {row["actor"] for row in report} == {0, 1}
