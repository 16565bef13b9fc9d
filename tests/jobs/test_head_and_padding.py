"""The two requests that change a model's config: a quantized head or embedding, and MLPs widened for many ranks."""

import pytest
import releases
import tiny
import torch
from outputs import config_of, distance, float_model, float_tensors, load_strictly, report_of, scheme_of, tensors_of

import rayquant
from rayquant import RayquantError


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", tiny.random_rows()[-12:])


def logits(model):
    return model(tiny.probe_ids()).logits


def stored_bytes(folder):
    return sum(tensor.nbytes for tensor in tensors_of(folder).values())


@pytest.mark.parametrize(
    ("family", "ends"),
    [
        ("llama", {"head_bits": 4}),
        ("llama", {"embedding_bits": 4}),
        ("gemma3_text", {"head_bits": 8, "embedding_bits": 8}),
        pytest.param("mixtral", {"head_bits": 8}, marks=pytest.mark.exhaustive),
    ],
)
def test_quantized_ends_are_untied_declared_and_loaded(quantize, models, family, ends):
    source = models(family)
    out = quantize(source, method="rtn", **ends)
    config, tensors = config_of(out), tensors_of(out)
    assert config["tie_word_embeddings"] is False
    for module, setting in (("lm_head", "head_bits"), ("model.embed_tokens", "embedding_bits")):
        if bits := ends.get(setting):
            assert f"{module}.weight" not in tensors
            assert scheme_of(module, config["quantization_config"]) == (bits, 32, True)
            assert module in {row["module"] for row in report_of(out)}
        else:
            assert torch.equal(tensors[f"{module}.weight"], tensors_of(source)["model.embed_tokens.weight"])
    if "embedding_bits" in ends:
        assert "transformers will not load the result" in quantize.notices
        found, wanted = (float_tensors(folder)["model.embed_tokens.weight"] for folder in (out, source))
        assert 0 < distance(found, wanted) < 0.12
    else:
        assert torch.equal(logits(load_strictly(out)), logits(float_model(out)))
    assert rayquant.plan(source, method="rtn", group_size=32, **ends).output_bytes == stored_bytes(out)


@pytest.mark.parametrize("end", ["head_bits", pytest.param("embedding_bits", marks=pytest.mark.exhaustive)])
def test_the_check_rows_see_a_quantized_end(quantize, models, tmp_path, end):
    source, text = models("llama"), tiny.save_rows(tmp_path / "text.jsonl", tiny.random_rows(1)[:2])
    quantize(source, "float", method="gptq", bits=8, eval_text=text)
    floor = quantize.summary.report.scores.kl
    out = quantize(source, method="gptq", bits=8, eval_text=text, **{end: 4})
    assert quantize.summary.report.scores.kl > 5 * floor
    assert quantize.summary.report.scores.kl == pytest.approx(rayquant.evaluate(source, out, text=text).scores.kl, 0.02)


def test_a_head_in_the_other_formats(quantize, models):
    config = config_of(quantize(models("llama"), method="rtn", format="gptq", head_bits=8))["quantization_config"]
    assert config["lm_head"] is True
    assert scheme_of("lm_head", config) == (8, 32, True)
    with pytest.raises(RayquantError, match="cannot hold lm_head: it holds only 4 bits"):
        quantize(models("llama"), "awq", format="awq", head_bits=8)
    with pytest.raises(RayquantError, match="cannot hold a quantized embedding"):
        quantize(models("llama"), "awq", format="gptq", embedding_bits=8)


@pytest.mark.parametrize(
    ("family", "widths"),
    [
        ("phi3", {"intermediate_size": 96}),
        ("granitemoe", {"intermediate_size": 96}),
        ("gpt_oss", {"intermediate_size": 96}),
        ("qwen2_moe", {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 160}),
        ("deepseek_v3", {"moe_intermediate_size": 96, "n_shared_experts": 2}),
    ],
)
def test_widening_keeps_the_logits(quantize, tmp_path, family, widths):
    source = tiny.save_model(family, tmp_path / "source", torch.float32, **widths)
    out = quantize(source, method="awq", tensor_parallel=2, rounding=False)
    grown = {key: width + 32 for key, width in widths.items() if key.endswith("size")}
    assert config_of(out) == config_of(source) | grown
    assert distance(logits(float_model(out)), logits(load_strictly(source))) < 1e-3


@pytest.mark.exhaustive
def test_a_widened_model_loads_and_is_as_accurate(quantize, rows_file, tmp_path):
    source = tiny.save_model("mixtral", tmp_path / "source", intermediate_size=96)
    plain = quantize(source, "plain", group_size=None)
    out = quantize(source, group_size=None, tensor_parallel=4)
    assert "widened with zero channels: intermediate_size is 128" in quantize.notices
    model = load_strictly(out)
    assert torch.equal(logits(model), logits(float_model(out)))
    assert not model.model.layers[1].mlp.experts.gate_up_proj[:, 96:128].any()
    kl, plain_kl = (rayquant.evaluate(source, folder, text=rows_file).scores.kl for folder in (out, plain))
    assert kl < 1.5 * plain_kl
    forecast = rayquant.plan(source, method="rtn", tensor_parallel=4)
    assert forecast.tensor_parallel_sizes == (1, 2, 4)
    assert forecast.output_bytes == stored_bytes(out)


def test_extra_layers_and_float_modules_of_an_fp8_source_are_widened_too(quantize, tmp_path):
    source = releases.save_deepseek(tmp_path / "source")
    encoded, decoded = releases.release(source, tmp_path, releases.fp8_blocks, releases.FP8_CONFIG)
    tensors = tensors_of(quantize(encoded, method="rtn", tensor_parallel=4, preset="experts-only"))
    before = tensors_of(decoded)
    for key in ("model.layers.2.mlp.experts.3.down_proj.weight", "model.layers.1.mlp.shared_experts.down_proj.weight"):
        assert torch.equal(tensors[key], torch.cat([before[key], torch.zeros_like(before[key])], 1))


def test_attention_is_never_widened(quantize, models):
    with pytest.raises(RayquantError, match=r"does not divide the 32 columns of \S+o_proj on each of 4 ranks"):
        quantize(models("llama"), group_size=64, tensor_parallel=4)
