"""The named schemes, against the compressed-tensors library's presets and reader."""

import json
from typing import get_args

import pytest
import tiny
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from in_process import evaluate, quantize
from outputs import config_of, digests, distance, load_strictly, tensors_of
from scheme_reader import declared_schemes, decoded_weights, rounded_inputs

import rayquant
from rayquant import RayquantError
from rayquant.kernels.quantizers.activations import InputRounding
from rayquant.kernels.quantizers.scheme import FIXED_SCHEMES
from rayquant.settings import Settings, parse
from rayquant.settings.rules import Name

SCHEMES = [name for name in get_args(Name) if name in FIXED_SCHEMES]
DECLARED = {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "scale_dtype"}
WIDE_EXPERTS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "num_experts": 4}


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", tiny.random_rows()[:8])


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """A dense layer, then routed experts beside a shared one."""
    return tiny.save_model("qwen2_moe", tmp_path_factory.mktemp("moe"), **WIDE_EXPERTS)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.save_model("llama", tmp_path_factory.mktemp("dense"), num_hidden_layers=2, intermediate_size=256)


def declared(arguments):
    return arguments and arguments.model_dump(include=DECLARED)


def assert_same_logits(*folders):
    assert torch.equal(*(rayquant.load(folder, device="cpu")(tiny.probe_ids()).logits for folder in folders))


def assert_library_decodes_the_same(out, scratch):
    rayquant.export(out, scratch, format="dense")
    ours = tensors_of(scratch)
    theirs = decoded_weights(out)
    assert theirs
    for key, weight in theirs.items():
        assert torch.equal(ours[key], weight), key


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_is_the_librarys_preset_and_decodes_alike(moe, rows_file, tmp_path, scheme):
    out = tmp_path / "out"
    quantize(moe, out, scheme=scheme.lower(), calibration=rows_file)
    preset = preset_name_to_scheme(scheme, ["Linear"])
    expert = declared_schemes(out)["model.layers.1.mlp.experts.3.down_proj"]
    assert declared(expert.weights) == declared(preset.weights)
    assert declared(expert.input_activations) == declared(preset.input_activations)
    assert_library_decodes_the_same(out, tmp_path / "dense")
    planned = rayquant.plan(moe, scheme=scheme, calibration=rows_file).output_bytes
    assert planned == sum(tensor.nbytes for tensor in tensors_of(out).values())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_load_gives_the_logits_of_transformers(dense, rows_file, tmp_path, scheme):
    quantize(dense, tmp_path / "out", scheme=scheme, method="gptq", calibration=rows_file)
    models = rayquant.load(tmp_path / "out", device="cpu"), load_strictly(tmp_path / "out"), load_strictly(dense)
    ours, theirs, source = (model(tiny.probe_ids()).logits for model in models)
    # The library makes the activations' scales in bfloat16, so it rounds some the other way.
    closeness = 1.1 if FIXED_SCHEMES[scheme].activations else 0.1
    assert distance(ours, theirs) < closeness * distance(theirs, source)
    assert distance(ours, source) == pytest.approx(distance(theirs, source), rel=0.15)


@pytest.mark.parametrize("method", ["rtn", "awq", "gptq", "tuned"])
def test_every_method_solves_fp4(moe, rows_file, tmp_path, method):
    quantize(moe, tmp_path / "out", scheme="MXFP4", method=method, calibration=rows_file, added_tokens=0)
    assert_library_decodes_the_same(tmp_path / "out", tmp_path / "dense")


@pytest.mark.parametrize("scheme", ["NVFP4", "MXFP4", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_inputs_are_rounded_as_the_library_rounds_them(scheme):
    torch.manual_seed(0)
    inputs = torch.randn(2, 50, 256) * torch.randn(2, 50, 1).exp()
    # Small enough to clip the largest tokens.
    global_scale = torch.tensor([256.0]) if scheme == "NVFP4" else None
    wanted = rounded_inputs(inputs, preset_name_to_scheme(scheme, []).input_activations, global_scale)
    found = InputRounding(FIXED_SCHEMES[scheme].activations, global_scale)(inputs)
    assert torch.isclose(found, wanted, rtol=1e-5, atol=0).float().mean() > 0.999


def test_eval_and_load_round_the_activations(moe, rows_file, tmp_path):
    kl = {}
    errors = {}
    wanted = load_strictly(moe)(tiny.probe_ids()).logits
    for scheme in ("MXFP4", "MXFP4A16"):
        quantize(moe, tmp_path / scheme, scheme=scheme, method="rtn", preset="experts-only")
        kl[scheme] = evaluate(moe, tmp_path / scheme, text=rows_file, samples=2).scores.kl
        errors[scheme] = distance(rayquant.load(tmp_path / scheme, device="cpu")(tiny.probe_ids()).logits, wanted)
    assert digests(tmp_path / "MXFP4") == digests(tmp_path / "MXFP4A16")
    assert kl["MXFP4"] > 1.3 * kl["MXFP4A16"]
    assert errors["MXFP4"] > 1.1 * errors["MXFP4A16"]


def test_a_source_is_run_without_its_activations_rounding(dense, rows_file, tmp_path):
    quantize(dense, tmp_path / "source", scheme="MXFP4", method="rtn")
    rayquant.export(tmp_path / "source", tmp_path / "decoded", format="dense")
    for name in ("source", "decoded"):
        quantize(tmp_path / name, tmp_path / f"from-{name}", method="gptq", calibration=rows_file)
    assert digests(tmp_path / "from-source") == digests(tmp_path / "from-decoded")


def test_rules_mix_schemes(moe, tmp_path):
    rules = [{"match": "*.self_attn.*", "scheme": "fp8_dynamic"}, {"match": "*.0.mlp.*", "bits": 8}]
    quantize(moe, tmp_path / "out", scheme="MXFP4A16", method="rtn", rules=rules)
    formats = {module: scheme.format for module, scheme in declared_schemes(tmp_path / "out").items()}
    assert formats["model.layers.1.self_attn.q_proj"] == "float-quantized"
    assert formats["model.layers.0.mlp.up_proj"] == "pack-quantized"
    assert formats["model.layers.1.mlp.experts.0.up_proj"] == "mxfp4-pack-quantized"
    assert config_of(tmp_path / "out")["quantization_config"]["format"] == "mixed-precision"
    assert_library_decodes_the_same(tmp_path / "out", tmp_path / "dense")


def test_the_weight_only_names_stand_for_bits(dense, tmp_path):
    quantize(dense, tmp_path / "named", scheme="w8a16", method="rtn", format="gptq", group_size=64)
    quantize(dense, tmp_path / "bits", bits=8, method="rtn", format="gptq", group_size=64)
    assert digests(tmp_path / "named") == digests(tmp_path / "bits")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scheme": "FP4"}, "MXFP4A16"),
        ({"scheme": "MXFP4", "bits": 8}, "4 bits, not 8"),
        ({"scheme": "MXFP4", "group_size": 128}, "group size of 32"),
        ({"scheme": "W8A8", "asymmetric": True}, "is symmetric"),
        ({"scheme": "W8A8", "format": "gptq"}, "only in the compressed-tensors format"),
        ({"scheme": "MXFP4", "adapter_rank": 8}, "adapter"),
        ({"scheme": "MXFP4", "method": "qqq", "format": "compressed-tensors"}, "qqq gives W4A8"),
        ({"rules": [{"match": "*", "scheme": "MXFP4"}], "format": "awq"}, "only in the compressed-tensors format"),
    ],
)
def test_what_contradicts_a_scheme_is_refused(settings, message):
    with pytest.raises(RayquantError, match=message):
        parse(Settings, settings)


def test_a_scheme_replaces_a_recipes_grid(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("{bits: 3, group_size: 64, asymmetric: true, seed: 5}")
    settings = parse(Settings, {"scheme": "W8A8"}, recipe)
    assert (settings.bits, settings.group_size, settings.asymmetric, settings.seed) == (8, None, False, 5)


def test_columns_that_do_not_fill_a_schemes_groups_are_refused(tmp_path):
    model = tiny.save_model("llama", tmp_path / "model", num_hidden_layers=1, hidden_size=80, num_attention_heads=2)
    with pytest.raises(RayquantError, match=r"MXFP4 needs columns in multiples of 32, and .*q_proj has 80"):
        rayquant.plan(model, scheme="MXFP4", method="rtn")


@pytest.mark.parametrize("scheme", ["NVFP4", "NVFP4A16"])
def test_modelopts_layout_has_the_same_codes_and_reciprocal_scales(dense, rows_file, tmp_path, scheme):
    out = tmp_path / "out"
    exported = tmp_path / "exported"
    quantize(dense, out, scheme=scheme, kv_cache="fp8", method="gptq", calibration=rows_file)
    rayquant.export(out, exported, format="modelopt")
    before = tensors_of(out)
    after = tensors_of(exported)
    assert len(before) == len(after)
    linear = "model.layers.1.mlp.up_proj"
    assert torch.equal(after[f"{linear}.weight"], before[f"{linear}.weight_packed"])
    assert after[f"{linear}.weight_scale_2"] * before[f"{linear}.weight_global_scale"] == 1
    assert after["model.layers.1.self_attn.v_proj.v_scale"] == before["model.layers.1.self_attn.v_scale"]
    assert json.loads((exported / "hf_quant_config.json").read_text())["quantization"]["kv_cache_quant_algo"] == "FP8"
    assert_same_logits(out, exported)


def test_sglangs_w4afp8_layout_gives_the_same_logits(moe, rows_file, tmp_path):
    quantize(moe, tmp_path / "out", scheme="W4AFP8", method="gptq", calibration=rows_file)
    rayquant.export(tmp_path / "out", tmp_path / "exported", format="w4afp8", engine="rayquant")
    expert = "model.layers.1.mlp.experts.2.down_proj"
    words = tensors_of(tmp_path / "out")[f"{expert}.weight_packed"]
    octets = tensors_of(tmp_path / "exported")[f"{expert}.weight"]
    assert torch.equal(octets.view(torch.uint8), words.view(torch.uint8) ^ 0x88)
    assert_same_logits(tmp_path / "out", tmp_path / "exported")


@pytest.mark.parametrize("layout", ["modelopt", "w4afp8"])
def test_a_layout_that_cannot_hold_the_scheme_is_refused(dense, tmp_path, layout):
    quantize(dense, tmp_path / "out", method="rtn")
    with pytest.raises(RayquantError, match=f"The {layout} format cannot hold"):
        rayquant.export(tmp_path / "out", tmp_path / "exported", format=layout)
    assert not list((tmp_path / "exported").glob("*"))


def test_a_recipe_extends_a_built_in_one(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("extends: glm-4-moe-blackwell\nsamples: 16\n")
    settings = parse(Settings, {"tensor_parallel": 4}, recipe)
    assert (settings.scheme, settings.seq_len, settings.tensor_parallel) == ("NVFP4", 4096, 4)
    assert (settings.samples, settings.tokens_per_expert) == (16, None)
    recipe.write_text(f"extends: {recipe}\n")
    with pytest.raises(RayquantError, match="only a built-in one"):
        parse(Settings, {}, recipe)
