"""Scales that linears share, those that are calibrated for activations, and sources that keep their bytes."""

import json
import re
import shutil

import pytest
import releases
import tiny
import torch
from in_process import evaluate, quantize
from outputs import (
    config_of,
    digests,
    distance,
    float_model,
    linear_tensors,
    load_strictly,
    tensors_of,
    token_distances,
)
from scheme_reader import declared_schemes, decoded_weights, quantized_linears
from transformers import DynamicCache

import rayquant
from rayquant import RayquantError
from rayquant.runtime.linear import PackedLinear

NVFP4_RANGE = 6 * 448
WIDE_EXPERTS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "num_experts": 4}


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", tiny.random_rows()[:8])


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Linears that are fused differ in size, and so do the experts."""
    folder = tiny.save_model("qwen2_moe", tmp_path_factory.mktemp("moe"), **WIDE_EXPERTS)

    def unbalance(tensors):
        for key, tensor in tensors.items():
            if key.endswith(("v_proj.weight", "up_proj.weight")):
                tensor *= 40 if ".experts.3." in key else 5
            if key.endswith("experts.3.down_proj.weight"):
                tensor /= 8

    tiny.edit_tensors(folder, unbalance)
    return folder


@pytest.fixture(scope="module")
def nvfp4(moe, rows_file, tmp_path_factory):
    """As another tool would write it, with global scales that are no powers of two."""
    out = tmp_path_factory.mktemp("nvfp4") / "out"
    quantize(moe, out, scheme="NVFP4", method="gptq", calibration=rows_file)
    tensors = {key: 0.93 * tensor if "global" in key else tensor for key, tensor in tensors_of(out).items()}
    return saved_as(out, tensors, out.with_name("foreign"))


def saved_as(like, tensors, folder):
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("model*", "rayquant*", "README.md"))
    tiny.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def distinct(linears, leaf, *endings):
    return {float(leaves[leaf]) for module, leaves in linears.items() if module.endswith(endings)}


def assert_fused_linears_share(linears, layer, leaf):
    own = {module: leaves for module, leaves in linears.items() if module.startswith(layer)}
    assert len(distinct(own, leaf, "q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa")) == 1
    for block in {module.removesuffix("gate_proj") for module in own if module.endswith("gate_proj")}:
        assert len(distinct(own, leaf, f"{block}gate_proj", f"{block}up_proj")) == 1, block


def input_peaks(model, ids):
    peaks = {}
    for name, module in model.named_modules():
        if isinstance(module, PackedLinear):
            module.register_forward_pre_hook(lambda one, args: peaks.update({one: float(args[0].abs().max())}))
            module.name = name
    model(ids)
    return peaks


@pytest.mark.parametrize("method", ["rtn", "awq", "gptq", "refined", "tuned"])
def test_nvfp4s_global_scales_are_shared_and_hold_other_text(moe, rows_file, tmp_path, method):
    out = tmp_path / "out"
    quantize(moe, out, scheme="NVFP4", method=method, calibration=rows_file, added_tokens=0)
    linears = quantized_linears(out)
    for layer in ("model.layers.0.", "model.layers.1."):
        for leaf in ("weight_global_scale", "input_global_scale"):
            assert_fused_linears_share(linears, layer, leaf)
    experts = {module: leaves for module, leaves in linears.items() if ".experts." in module}
    assert len(distinct(experts, "input_global_scale", "gate_proj", "up_proj")) == 1
    assert len(distinct(experts, "input_global_scale", "down_proj")) == 1
    assert len(distinct(experts, "weight_global_scale", "up_proj", "down_proj")) > 1
    assert all(leaves["weight_scale"].float().min() >= 2**-6 for leaves in linears.values())

    peaks = input_peaks(rayquant.load(out, device="cpu"), tiny.probe_ids())
    assert len(peaks) == len(linears)
    # The experts share each scale, so it is judged by the one with the largest inputs.
    headrooms = {}
    for linear, peak in peaks.items():
        sharing = re.sub(r"(?<=experts\.packed\.)\d+", "*", linear.name)
        headrooms.setdefault(sharing, []).append(NVFP4_RANGE / float(linear.input_rounding.global_scale) / peak)
    for sharing, each in headrooms.items():
        assert 1.2 < min(each) < 500, sharing


def test_tiles_of_one_linear_share_their_scales(rows_file, tmp_path, monkeypatch):
    model = tiny.save_model("llama", tmp_path / "model", num_hidden_layers=1, intermediate_size=384)
    for scheme in ("NVFP4A16", "FP8_BLOCK"):
        quantize(model, tmp_path / f"whole-{scheme}", scheme=scheme, method="gptq", calibration=rows_file)
    monkeypatch.setattr("rayquant.pipeline.planning.partition._MOST_TILE_WEIGHTS", 128 * 80)
    for scheme in ("NVFP4A16", "FP8_BLOCK"):
        done = quantize(model, tmp_path / scheme, scheme=scheme, method="gptq", calibration=rows_file)
        plan = done.executor.worker.context_for(call=None).plan
        assert len(plan.tiles(0, plan.layers[0].input_groups[2])) > 6
        whole = decoded_weights(tmp_path / f"whole-{scheme}")
        assert all(distance(weight, whole[key]) < 0.02 for key, weight in decoded_weights(tmp_path / scheme).items())


@pytest.mark.parametrize("method", ["gptq", "refined"])
def test_idle_experts_get_input_scales_that_hold_their_tokens(moe, tmp_path, method):
    # The fewest that still tell a range: one token alone leaves an expert 10% short.
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [[5, 6, 5, 6]])
    done = quantize(moe, tmp_path / "out", scheme="NVFP4", method=method, calibration=rows)
    assert any(record.tokens == 0 for record in done.summary.report.records)
    peaks = input_peaks(rayquant.load(tmp_path / "out", device="cpu"), tiny.probe_ids())
    experts = {linear: peak for linear, peak in peaks.items() if ".experts." in linear.name}
    assert len(experts) == 12
    assert all(peak * float(linear.input_rounding.global_scale) < NVFP4_RANGE for linear, peak in experts.items())


def test_an_extra_layer_shares_scales_and_keeps_16_bit_activations(rows_file, tmp_path):
    source = releases.save_deepseek(tmp_path / "source")
    tiny.edit_tensors(source, lambda tensors: [one.mul_(9) for key, one in tensors.items() if "up_proj" in key])
    settings = {"scheme": "NVFP4", "method": "rtn", "extra_layers": "rtn", "engine": "vllm"}
    quantize(source, tmp_path / "out", calibration=rows_file, **settings)
    assert_fused_linears_share(quantized_linears(tmp_path / "out"), "model.layers.2.", "weight_global_scale")
    for module, scheme in declared_schemes(tmp_path / "out").items():
        assert (scheme.input_activations is None) == module.startswith(("model.layers.2.", "mtp.")), module


@pytest.mark.parametrize("method", ["rtn", "awq", "gptq", "refined"])
def test_w4afp8s_scales_survive_their_rounding_to_e4m3(moe, rows_file, tmp_path, method):
    quantize(moe, tmp_path / "out", scheme="W4AFP8", method=method, calibration=rows_file)
    for module, scheme in declared_schemes(tmp_path / "out").items():
        assert scheme.weights.strategy == ("group" if ".experts." in module else "block")
    assert config_of(tmp_path / "out")["quantization_config"]["format"] == "pack-quantized"

    wide = tiny.save_model("llama", tmp_path / "wide", num_hidden_layers=1, intermediate_size=768)
    quantize(wide, tmp_path / "dense", scheme="W4AFP8", method=method, calibration=rows_file)
    scales = tensors_of(tmp_path / "dense")["model.layers.0.mlp.down_proj.weight_scale"].float()
    by_row = scales.amax(1, keepdim=True) / 448
    assert torch.equal((scales / by_row / 8).to(torch.float8_e4m3fn).float() * 8 * by_row, scales)
    assert (scales != scales[:, :1]).any()


@pytest.mark.parametrize(("family", "method"), [("llama", "refined"), ("llama", "rtn"), ("deepseek_v3", "awq")])
def test_the_caches_scales_hold_other_text(rows_file, tmp_path, family, method):
    model = tiny.save_model(family, tmp_path / "model", num_hidden_layers=2)
    settings = {"kv_cache": "fp8", "method": method, "calibration": rows_file, "group_size": 32, "engine": "rayquant"}
    out = tmp_path / "out"
    quantize(model, out, **settings)
    tensors = tensors_of(out)
    assert config_of(out)["quantization_config"]["kv_cache_scheme"]["strategy"] == "tensor"
    assert rayquant.plan(model, **settings).output_bytes == sum(tensor.nbytes for tensor in tensors.values())

    cache = DynamicCache()
    logits = rayquant.load(out, device="cpu")(tiny.probe_ids(), cache=cache, use_cache=True).logits
    for index, layer in enumerate(cache.layers):
        peaks = [float(cached.abs().max()) for cached in (layer.keys, layer.values)]
        for leaf, peak in zip("kv", [max(peaks)] * 2 if family == "deepseek_v3" else peaks, strict=True):
            assert 1.3 < 448 * float(tensors[f"model.layers.{index}.self_attn.{leaf}_scale"]) / peak < 8
    # transformers rounds the cache, which may send a token to another expert.
    assert token_distances(load_strictly(out)(tiny.probe_ids()).logits, logits).quantile(0.9) < 0.1
    assert evaluate(model, out, text=rows_file, samples=2).scores.kl > 0


def test_a_cache_whose_scales_no_engine_would_find_is_refused(models):
    with pytest.raises(RayquantError, match="find no scales for a layer's attn"):
        rayquant.plan(models("gpt2"), kv_cache="fp8")
    with pytest.raises(RayquantError, match="only in the compressed-tensors format"):
        rayquant.plan(models("gpt2"), kv_cache="fp8", format="gptq")


@pytest.mark.parametrize("method", ["rtn", "refined"])
def test_an_nvfp4_source_keeps_its_bytes(nvfp4, rows_file, tmp_path, method):
    quantize(nvfp4, tmp_path / "out", scheme="NVFP4", method=method, calibration=rows_file)
    before = quantized_linears(nvfp4)
    after = quantized_linears(tmp_path / "out")
    assert before.keys() == after.keys()
    for module, leaves in before.items():
        for leaf, tensor in leaves.items():
            assert torch.equal(after[module][leaf].view(torch.uint8), tensor.view(torch.uint8)), (module, leaf)


def test_linears_that_are_solved_leave_the_kept_ones_right(nvfp4, rows_file, tmp_path):
    rules = [{"match": "*.o_proj", "bits": 8}, {"match": "*.shared_expert.*", "bits": 8}]
    quantize(nvfp4, tmp_path / "out", scheme="NVFP4A16", rules=rules, calibration=rows_file)
    found, wanted = (float_model(folder)(tiny.probe_ids()).logits for folder in (tmp_path / "out", nvfp4))
    assert distance(found, wanted) < 0.05


def test_a_source_whose_fused_linears_differ_is_refused(nvfp4, tmp_path):
    source = shutil.copytree(nvfp4, tmp_path / "source")
    tiny.edit_tensors(source, lambda tensors: tensors["model.layers.0.self_attn.k_proj.weight_global_scale"].mul_(2))
    with pytest.raises(RayquantError, match="different global scales"):
        quantize(source, tmp_path / "out", scheme="NVFP4A16", method="rtn")


@pytest.mark.parametrize("config_file", ["config.json", "hf_quant_config.json"])
def test_modelopts_layout_is_read_like_compressed_tensors(nvfp4, rows_file, moe, tmp_path, config_file):
    names = {"weight_packed": "weight", "weight_global_scale": "weight_scale_2", "input_global_scale": "input_scale"}
    tensors = {}
    for key, tensor in tensors_of(nvfp4.with_name("out")).items():
        module, _, leaf = key.rpartition(".")
        tensors[f"{module}.{names.get(leaf, leaf)}"] = 1 / tensor[0] if "global" in leaf else tensor
    source = saved_as(nvfp4, tensors, tmp_path / "modelopt")
    config = config_of(source)
    del config["quantization_config"]
    (source / "config.json").write_text(json.dumps(config))
    if config_file == "config.json":
        releases.edit_config(source, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    else:
        (source / config_file).write_text(json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16}}))

    folders = source, nvfp4.with_name("out")
    assert torch.equal(*(rayquant.load(folder, device="cpu")(tiny.probe_ids()).logits for folder in folders))
    assert len({evaluate(moe, folder, text=rows_file, samples=2).scores.kl for folder in folders}) == 1
    quantize(source, tmp_path / "again", scheme="NVFP4", method="rtn", calibration=rows_file)
    assert digests(tmp_path / "again") == digests(folders[1])
    assert not (tmp_path / "again" / "hf_quant_config.json").exists()


def test_mxfp4_stacks_keep_their_bytes(models, rows_file, tmp_path):
    source, _ = releases.release(models("gpt_oss"), tmp_path / "gpt", releases.mxfp4_stacks, {"quant_method": "mxfp4"})
    quantize(source, tmp_path / "out", scheme="MXFP4A16", engine="rayquant", calibration=rows_file)
    before = tensors_of(source)
    after = linear_tensors(tmp_path / "out")
    for leaf, stack in (("weight_packed", "blocks"), ("weight_scale", "scales")):
        gate_up = before[f"model.layers.1.mlp.experts.gate_up_proj_{stack}"][2].flatten(1)
        assert torch.equal(after[f"model.layers.1.mlp.experts.2.up_proj.{leaf}"], gate_up[1::2])
        down = before[f"model.layers.1.mlp.experts.down_proj_{stack}"][2].flatten(1)
        assert torch.equal(after[f"model.layers.1.mlp.experts.2.down_proj.{leaf}"], down)


def test_w4afp8_keeps_a_sources_fp8_blocks(moe, rows_file, tmp_path):
    quantize(moe, tmp_path / "fp8", scheme="FP8_BLOCK", method="rtn")
    tensors = tensors_of(tmp_path / "fp8")
    tensors |= {key: 0.9 * tensor for key, tensor in tensors.items() if key.endswith("weight_scale")}
    source = saved_as(tmp_path / "fp8", tensors, tmp_path / "source")
    quantize(source, tmp_path / "out", scheme="W4AFP8", calibration=rows_file)
    after = tensors_of(tmp_path / "out")
    for key in (key for key in tensors if "_proj.weight" in key and ".experts." not in key):
        assert torch.equal(after[key].float(), tensors[key].float()), key
    assert "model.layers.1.mlp.experts.0.up_proj.weight_packed" in after
