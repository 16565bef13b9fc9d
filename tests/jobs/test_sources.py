"""Sources that are already quantized, and layers that transformers ignores."""

import json
import re
import shutil

import pytest
import releases
import tiny
import torch
from outputs import config_of, digests, distance, float_tensors, is_ignored, load_strictly, tensors_of

import rayquant
from rayquant import RayquantError

EXTRA = ("model.layers.2.", "mtp.")


@pytest.fixture(scope="module")
def sources(tmp_path_factory, models):
    """For each encoding, a checkpoint and its decoded twin."""
    root = tmp_path_factory.mktemp("releases")
    deepseek = releases.save_deepseek(root / "deepseek")
    made = {
        "fp8": releases.release(deepseek, root / "fp8", releases.fp8_blocks, releases.FP8_CONFIG),
        "int4": releases.release(deepseek, root / "int4", releases.int4_experts, releases.INT4_CONFIG),
        "mxfp4": releases.release(models("gpt_oss"), root / "mxfp4", releases.mxfp4_stacks, {"quant_method": "mxfp4"}),
    }
    releases.edit_config(made["int4"][0], model_type="kimi_k2")
    return made


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", tiny.random_rows()[-12:])


def stored_bytes(folder):
    return sum(tensor.nbytes for tensor in tensors_of(folder).values())


@pytest.mark.parametrize(("encoding", "method"), [("fp8", "refined"), ("int4", "awq"), ("mxfp4", "gptq")])
def test_a_quantized_source_gives_the_bytes_of_its_decoded_copy(quantize, sources, encoding, method):
    encoded, decoded = sources[encoding]
    ours, twin = quantize(encoded, "ours", method=method), quantize(decoded, "twin", method=method)
    assert digests(ours) == digests(twin)
    assert config_of(ours) == config_of(twin) | {"model_type": config_of(encoded)["model_type"]}
    assert rayquant.plan(encoded, method="rtn", group_size=32).output_bytes == stored_bytes(ours)


@pytest.mark.parametrize(
    ("encoding", "key"),
    [
        ("fp8", "model.layers.1.self_attn.kv_b_proj.weight_scale_inv"),
        ("fp8", "model.layers.2.mlp.experts.1.up_proj.weight_scale_inv"),
        ("mxfp4", "model.layers.0.mlp.experts.down_proj_scales"),
        ("int4", "model.layers.1.mlp.experts.3.up_proj.weight_scale"),
    ],
)
def test_a_missing_scale_is_an_error(quantize, sources, tmp_path, encoding, key):
    source = shutil.copytree(sources[encoding][0], tmp_path / "source")
    tiny.edit_tensors(source, lambda tensors: tensors.pop(key))
    with pytest.raises(RayquantError, match=rf"{re.escape(key.rpartition('.')[0])}.* missing"):
        quantize(source, method="rtn")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_fp8", [True, False])
@pytest.mark.parametrize("fate", ["float", "rtn"])
def test_extra_layers_are_written_and_declared(quantize, sources, is_fp8, fate):
    source, wanted = sources["fp8"][not is_fp8], tensors_of(sources["fp8"][1])
    settings = {"method": "rtn", "extra_layers": fate, "group_size": 32, "calibration": None}
    out = quantize(source, **settings)
    stored, found, config = tensors_of(out), float_tensors(out), config_of(out)["quantization_config"]
    assert found.keys() == wanted.keys()
    assert json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].keys() == stored.keys()
    assert torch.float8_e4m3fn not in {tensor.dtype for tensor in stored.values()}
    for key in (key for key in wanted if key.startswith(EXTRA)):
        module = key.removesuffix(".weight")
        is_rounded = fate == "rtn" and "_proj" in key and "eh_proj" not in key
        assert (f"{module}.weight_packed" in stored) == is_rounded
        assert 0 < distance(found[key], wanted[key]) < 0.15 if is_rounded else torch.equal(found[key], wanted[key])
        if wanted[key].ndim == 2:
            in_vllm = module.replace("model.layers.2.", "model.layers.2.mtp_block.")
            assert is_ignored(module, config) == is_ignored(in_vllm, config) != is_rounded
    assert rayquant.plan(source, **settings).output_bytes == stored_bytes(out)


def test_fp8_attention_is_kept_byte_for_byte(quantize, sources):
    encoded, decoded = sources["fp8"]
    out = quantize(encoded, preset="keep-attention")
    before, after = tensors_of(encoded), tensors_of(out)
    kept = [key for key in before if re.match(r"model\.layers\.[01]\.self_attn.*proj.*weight$", key)]
    assert len(kept) == 10
    for key in kept:
        assert torch.equal(after[key].view(torch.uint8), before[key].view(torch.uint8))
        assert torch.equal(after[f"{key}_scale"], before[f"{key}_scale_inv"])
    assert "model.layers.1.mlp.experts.0.up_proj.weight_packed" in after
    forecast = rayquant.plan(encoded, method="rtn", preset="keep-attention", group_size=32)
    assert forecast.output_bytes == stored_bytes(out)
    assert forecast.engines["transformers"] is None
    found, wanted = (load_strictly(folder, EXTRA)(tiny.probe_ids()).logits for folder in (out, decoded))
    assert distance(found, wanted) < 0.2


def test_only_fp8_blocks_can_be_kept(quantize, sources):
    with pytest.raises(RayquantError, match="cannot be kept as it is"):
        quantize(sources["int4"][0], rules=[{"match": "*.experts.*", "keep": "source"}])
    with pytest.raises(RayquantError, match="do not fill whole FP8 blocks"):
        quantize(sources["fp8"][0], rules=[{"match": "*.0.mlp.down_proj", "keep": "source"}])
    with pytest.raises(RayquantError, match="cannot mix FP8"):
        quantize(sources["fp8"][0], preset="keep-attention", format="gptq")


@pytest.mark.parametrize("encoding", ["fp8", pytest.param("mxfp4", marks=pytest.mark.exhaustive)])
def test_self_sampling_and_evaluation_read_a_quantized_source(quantize, sources, rows_file, encoding):
    encoded, decoded = sources[encoding]
    settings = {"method": "gptq", "calibration": None, "samples": 4, "seq_len": 16}
    out = quantize(encoded, **settings)
    assert digests(out) == digests(quantize(decoded, "twin", **settings))
    scores = rayquant.evaluate(encoded, out, text=rows_file, samples=2).scores
    assert scores.kl > 0
    assert scores == rayquant.evaluate(decoded, out, text=rows_file, samples=2).scores
