import pytest
import tiny
import torch
from outputs import distance, float_model, float_tensors, load_strictly, report_of, tensors_of

from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.rtn import round_to_nearest

SCHEME = Scheme(4, 32, True)


@pytest.mark.exhaustive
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
