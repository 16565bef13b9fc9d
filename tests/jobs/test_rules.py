"""Per-module rules and presets."""

import re

import pytest
import tiny
import torch
from outputs import config_of, digests, distance, float_model, load_strictly, scheme_of, tensors_of

import rayquant
from rayquant import RayquantError

MIXED = [
    {"match": "*.self_attn.o_proj", "bits": 3, "group_size": -1},
    {"match": r"re:.*\.0\.self_attn\.[qkv]_proj", "bits": 8, "asymmetric": True},
    {"match": "*.0.mlp.down_proj", "keep": "float"},
    {"match": "*.shared_expert.*", "group_size": 16},
]


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", tiny.random_rows()[-12:])


def logits(model):
    return model(tiny.probe_ids()).logits


def packed_modules(out):
    return {key.rpartition(".")[0] for key in tensors_of(out) if key.endswith(("weight_packed", "qweight"))}


def plan(source, **settings):
    return rayquant.plan(source, **{"method": "rtn", "group_size": 32} | settings)


def test_rules_set_each_modules_grid_and_transformers_agrees(quantize, models):
    source = models("qwen2_moe")
    out = quantize(source, rules=MIXED)
    config, tensors = config_of(out)["quantization_config"], tensors_of(out)
    wanted = {
        "0.self_attn.o_proj": (3, -1, True),
        "0.self_attn.k_proj": (8, 32, False),
        "1.self_attn.k_proj": (4, 32, True),
        "0.mlp.down_proj": None,
        "1.mlp.shared_expert.up_proj": (4, 16, True),
        "1.mlp.experts.5.down_proj": (4, 32, True),
    }
    assert {name: scheme_of(f"model.layers.{name}", config) for name in wanted} == wanted
    assert tensors["model.layers.0.self_attn.o_proj.weight_packed"].shape == (128, 12)
    assert "model.layers.0.mlp.down_proj.weight" in tensors
    found = logits(load_strictly(out))
    assert torch.equal(found, logits(float_model(out)))
    assert distance(found, logits(load_strictly(source))) < 0.3
    assert plan(source, rules=MIXED).output_bytes == sum(tensor.nbytes for tensor in tensors.values())


def test_gptq_overrides_cover_the_names_on_disk_and_the_fused_ones(quantize, models):
    rules = [
        {"match": "*.0.self_attn.[qkv]_proj", "bits": 8, "group_size": 64},
        {"match": "*.0.mlp.[gu]*_proj", "keep": "float"},
        {"match": "*.experts.*", "group_size": 64},
    ]
    source = models("qwen2_moe")
    out = quantize(source, method="gptq", format="gptq", rules=rules)
    config = config_of(out)["quantization_config"]
    wanted = {
        "0.self_attn.v_proj": (8, 64, True),
        "0.self_attn.qkv_proj": (8, 64, True),
        "1.self_attn.qkv_proj": (4, 32, True),
        "0.mlp.up_proj": None,
        "0.mlp.gate_up_proj": None,
        "0.mlp.down_proj": (4, 32, True),
        "1.mlp.experts": (4, 64, True),
        "1.mlp.experts.2.up_proj": (4, 64, True),
    }
    assert {name: scheme_of(f"model.layers.{name}", config) for name in wanted} == wanted
    assert distance(logits(float_model(out)), logits(load_strictly(source))) < 0.3
    assert "SGLang will not load" in quantize.notices


@pytest.mark.parametrize(
    ("job", "rule"),
    [
        ("gptq", {"method": "rtn"}),
        pytest.param("awq", {"method": "gptq"}, marks=pytest.mark.exhaustive),
        ("awq", {"clip": False}),
        pytest.param("awq", {"weight_term": False}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_rule_for_all_modules_does_what_the_setting_does(quantize, models, job, rule):
    source = models("mixtral")
    ruled = digests(quantize(source, "ruled", method=job, rules=[{"match": "*"} | rule]))
    assert ruled != digests(quantize(source, "plain", method=job))
    # gptq as a job calibrates on the quantized model's activations, and within an awq job on the source's.
    if rule.get("method") != "gptq":
        assert ruled == digests(quantize(source, "set", **{"method": job} | rule))


def test_a_rules_method_reaches_only_its_modules(quantize, models):
    source = models("mixtral")
    mixed = tensors_of(quantize(source, "mixed", method="gptq", rules=[{"match": "*.experts.*", "method": "rtn"}]))
    plain = tensors_of(quantize(source, "plain", method="rtn"))
    for key in (key for key in plain if key.endswith("weight_packed")):
        assert torch.equal(mixed[key], plain[key]) == ("experts" in key)


@pytest.mark.parametrize("method", ["refined", pytest.param("awq", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("kept", ["*.v_proj|*.[qk]_proj", "*.experts.*", "*.shared_expert.*|*.o_proj"])
def test_float_modules_follow_the_folds_around_them(quantize, models, method, kept):
    source, rules = models("qwen2_moe", torch.float32), [{"match": one, "keep": "float"} for one in kept.split("|")]
    out = quantize(source, method=method, rules=rules, rounding=False)
    assert distance(logits(load_strictly(out)), logits(load_strictly(source))) < 1e-3


@pytest.mark.parametrize("family", ["mixtral", pytest.param("deepseek_v3", marks=pytest.mark.exhaustive)])
def test_the_experts_only_preset(quantize, models, family):
    out = quantize(models(family), preset="experts-only")
    assert packed_modules(out)
    assert all(".experts." in module for module in packed_modules(out))
    assert torch.equal(logits(load_strictly(out)), logits(float_model(out)))


def test_the_attention_presets(quantize, models):
    source = models("mixtral")
    out = quantize(source, "8", preset="attention-8bit")
    config = config_of(out)["quantization_config"]
    assert all(scheme_of(module, config)[0] == (8 if "attn" in module else 4) for module in packed_modules(out))
    assert torch.equal(logits(load_strictly(out)), logits(float_model(out)))
    before, after = tensors_of(source), tensors_of(quantize(source, "kept", preset="keep-attention"))
    assert all(torch.equal(after[key], before[key]) for key in before if "attn" in key)


def test_a_recipe_file_holds_rules_and_they_come_before_the_preset(quantize, models, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("method: rtn\npreset: experts-only\nrules:\n  - {match: '*.o_proj', bits: 8}\n")
    modules = packed_modules(quantize(models("mixtral"), config=recipe))
    assert {module.rpartition(".")[2] for module in modules} == {"o_proj", "w1", "w2", "w3"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rules": [{"match": "*.q_proj", "bits": 8}]}, r"q_proj and \S+k_proj differently"),
        ({"rules": [{"match": "*.0.mlp.up_proj", "keep": "float"}]}, r"gate_proj and \S+up_proj differently"),
        ({"rules": [{"match": "*.experts.3.*", "bits": 8}]}, r"experts\.3\.gate_proj differently"),
        ({"rules": [{"match": "*.experts.*.down_proj", "bits": 8}]}, r"experts\.0\.down_proj differently"),
        ({"rules": [{"match": "*.o_proj", "bitz": 8}]}, "'bitz'; the nearest is 'bits'"),
        ({"rules": [{"match": "*.o_prj", "bits": 8}]}, r"matches no linear; the nearest name is '\*\.o_proj'"),
        ({"rules": [{"match": "re:(", "bits": 8}]}, "not a regular expression"),
        ({"rules": [{"match": "*", "keep": "float", "bits": 8}]}, "cannot have bits"),
        ({"rules": [{"match": "*", "keep": "float"}]}, "nothing to quantize"),
        ({"rules": [{"match": "*.o_proj", "method": "gptq"}]}, "needs statistics"),
        ({"rules": [{"match": "*.o_proj", "bits": 8}], "format": "awq"}, "only 4 bits"),
        ({"rules": [{"match": "*.o_proj", "asymmetric": True}], "format": "gptq"}, "two symmetries"),
        ({"rules": [{"match": "*.experts.*", "group_size": 128}]}, "does not divide the 64 columns"),
        ({"group_size": 64}, r"96 columns of \S+shared_expert\.down_proj; the sizes that fit are 32, 16, -1"),
    ],
)
def test_what_no_loader_could_use_is_refused(models, settings, message):
    with pytest.raises(RayquantError, match=message):
        plan(models("qwen2_moe"), **settings)


def test_a_preset_that_matches_nothing_is_refused(models):
    with pytest.raises(RayquantError, match="preset experts-only matches no linear"):
        plan(models("llama"), preset="experts-only")


def test_engines_that_will_not_load_the_result_are_named(models):
    source = models("mixtral")
    assert "asymmetric experts" in plan(source, asymmetric=True).engines["transformers"]
    assert "one scheme" in plan(source, rules=[{"match": "*.1.*.experts.*", "bits": 8}]).engines["transformers"]
    assert [name for name, reason in plan(source).engines.items() if reason] == ["GPTQModel"]


def test_what_only_sglang_refuses_is_named(models, rows_file, tmp_path):
    def refusal(source, **settings):
        engines = plan(source, **settings).engines
        assert engines["vLLM"] is None
        return engines["SGLang"] or ""

    narrow = tiny.save_model("llama", tmp_path, hidden_size=192, num_hidden_layers=1)
    assert "tiles" in refusal(narrow)
    assert not refusal(narrow, format="awq")
    assert not refusal(models("llama"))
    assert "tiles" in refusal(models("llama"), format="gptq")
    assert "kv_b_proj" in refusal(models("deepseek_v3"), format="gptq")
    adapted = {"method": "gptq", "calibration": rows_file, "adapter_rank": 8}
    assert "adapter" in refusal(models("mixtral"), format="gptq", **adapted)
    assert not refusal(models("mixtral"), **adapted)
    w4a8 = plan(models("mixtral"), method="qqq", format="compressed-tensors", calibration=rows_file)
    assert "int8 activations" in w4a8.engines["SGLang"]
    assert "--linear-backend humming" in " ".join(w4a8.cautions)


def test_experts_are_widened_for_sglang_unless_a_group_size_is_given(tmp_path):
    source = tiny.save_model("mixtral", tmp_path, hidden_size=256, intermediate_size=192, num_hidden_layers=1)
    assert plan(source).tensor_parallel_sizes == (1,)
    kept, wider = (plan(source, tensor_parallel=2, group_size=size) for size in (32, None))
    assert "tiles" in kept.engines["SGLang"]
    assert (wider.engines["SGLang"], wider.tensor_parallel_sizes) == (None, (1, 2))
    assert "intermediate_size is 256" in " ".join(wider.cautions)


def test_tensor_parallel_sizes_are_told_up_front(tmp_path):
    source = tiny.save_model("mixtral", tmp_path, hidden_size=256, intermediate_size=384)
    forecast = plan(source, group_size=128)
    assert forecast.tensor_parallel_sizes == (1,)
    assert re.search("sizes 1; a group size of 64 would allow 2", " ".join(forecast.cautions))
    assert "group size 64" in plan(source, group_size=None, tensor_parallel=2).headline
