import json
from contextlib import nullcontext

import pytest
import tiny
import torch
from outputs import (
    config_of,
    decode,
    digests,
    distance,
    float_model,
    float_tensors,
    is_ignored,
    linear_tensors,
    load_strictly,
    read_fields,
    tensors_of,
)

from rayquant import RayquantError
from rayquant.formats import adapter
from rayquant.formats.declaration import Declaration
from rayquant.formats.registry import FORMATS, format_of
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.rtn import round_to_nearest

INTEGER_FORMATS = [name for name in FORMATS if name not in ("compressed-tensors-fp8", "paroquant", "qqq")]
GRIDS = [
    (name, bits, group_size)
    for name in INTEGER_FORMATS
    for bits in ((4,) if "awq" in name else (2, 3, 4, 8))
    for group_size in ((64, 128) if name == "awq-gemv" else (16, 64, -1))
]


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("name", "bits", "group_size"), GRIDS)
def test_our_reader_and_an_independent_one_get_the_intended_weights(name, bits, group_size, symmetric):
    torch.manual_seed(0)
    codec = FORMATS[name]
    scheme, weight = Scheme(bits, group_size, symmetric, codec.scale_dtype("bfloat16")), torch.randn(192, 384)
    weight[::3] = weight[::3].abs()  # all-positive groups have the zero point 0
    rounded, config = round_to_nearest(weight, scheme), codec.describe(Declaration(scheme))
    leaves = {leaf: tensor.contiguous() for leaf, tensor in codec.encode(rounded, scheme).items()}
    assert torch.equal(decode(leaves, config), rounded.dequantize(torch.float32))
    reader = format_of(config)
    assert torch.equal(reader.decode(leaves, config).dequantize(torch.float32), rounded.dequantize(torch.float32))
    assert reader.shape({leaf: tensor.shape for leaf, tensor in leaves.items()}, config) == weight.shape


def test_gptqmodels_version_1_zero_points_borrow_from_their_neighbours():
    torch.manual_seed(0)
    scheme, weight = Scheme(4, 16, False, "float16"), torch.randn(32, 64)
    weight[::3] = weight[::3].abs()
    rounded = round_to_nearest(weight, scheme)
    leaves = FORMATS["gptq-v2"].encode(rounded, scheme)
    leaves["qzeros"] -= 0x11111111
    config = {"quant_method": "gptq", "format": "gptq", "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    assert torch.equal(format_of(config).decode(leaves, config).zeros, rounded.zeros)


@pytest.mark.parametrize("group_size", [128, -1])
def test_qqq_puts_each_code_and_scale_where_its_kernel_looks(group_size):
    torch.manual_seed(0)
    codec, scheme = FORMATS["qqq"], Scheme(4, group_size, True, "float32", "qqq")
    weight, is_grouped = round_to_nearest(torch.randn(192, 256), scheme), group_size > 0
    leaves = {leaf: tensor.contiguous() for leaf, tensor in codec.encode(weight, scheme).items()}
    line, word, nibble = torch.meshgrid(*map(torch.arange, (256 // 16, 2 * 192, 8)), indexing="ij")
    element = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7] if is_grouped else [4, 0, 5, 1, 6, 2, 7, 3])[nibble]
    thread = word % 128 // 4
    rows = 64 * (word // 128) + 16 * (word % 4) + thread // 4 + 8 * (element // 4)
    codes = weight.codes[rows, 16 * line + 4 * (thread % 4) + element % 4].long()
    assert torch.equal(read_fields(leaves["B"], 4), (codes if is_grouped else (codes - 8) % 16).flatten(1))
    place = torch.arange(192)
    by_row = place // 32 * 32 + 2 * (place % 32 // 8) + 8 * (place % 8 // 2) + place % 2
    by_group = place // 64 * 64 + 8 * (place % 8) + place % 64 // 8
    assert torch.equal(leaves["s_channel"], (weight.row_scales if is_grouped else weight.scales / 16)[by_row].T)
    assert torch.equal(leaves["s_group"], weight.scales[by_group].T if is_grouped else torch.empty(0))
    read = codec.decode(leaves, codec.describe(Declaration(scheme)))
    assert torch.equal(read.dequantize(torch.float32), weight.dequantize(torch.float32))
    del leaves["s_group"]
    with pytest.raises(KeyError) if is_grouped else nullcontext():
        assert torch.equal(codec.decode(leaves, codec.describe(Declaration(scheme))).codes, weight.codes)


def test_compressed_tensors_names_fused_linears_and_packed_experts_as_sglang_needs():
    scheme, describe = Scheme(4, 128, True), FORMATS["compressed-tensors"].describe
    linears = dict.fromkeys(["a.q_proj", "a.k_proj", "a.v_proj", "b.q_a_proj", "b.kv_a_proj_with_mqa"], scheme)
    declared = {"floats": ["c.in_proj_a", "c.in_proj_b"], "fp8": ["a.o_proj"]}
    config = describe(Declaration(scheme, linears, **declared))
    assert {"a.qkv_proj", "b.fused_qkv_a_proj_with_mqa"} < set(config["config_groups"]["group_0"]["targets"])
    assert is_ignored("c.in_proj_ba", config)
    assert config["format"] == "mixed-precision"
    config = describe(Declaration(scheme, linears, {"layers.0.mlp.experts": scheme}, **declared))
    formats = [one["format"] for one in (config, *config["config_groups"].values())]
    assert formats == ["pack-quantized", "pack-quantized", "float-quantized"]


def test_an_adapter_targets_mixtrals_experts_by_the_usual_names():
    ranks = dict.fromkeys(["a.o_proj", "a.experts.0.w1", "a.experts.0.w2", "a.experts.0.w3"], 8)
    assert adapter.describe(ranks)["target_modules"] == ["down_proj", "gate_proj", "o_proj", "up_proj"]


def test_an_unknown_layout_is_not_read_as_a_known_one():
    with pytest.raises(RayquantError, match="gptq layout marlin"):
        format_of({"quant_method": "gptq", "checkpoint_format": "marlin"})


@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_fp8_loads_in_transformers(quantize, models, family):
    out = quantize(models(family), format="compressed-tensors-fp8", group_size=-1)
    before, after = tensors_of(models(family)), float_tensors(out)
    assert tensors_of(out)["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn
    assert all(distance(after[key], before[key]) < 0.03 for key in before)
    assert torch.equal(load_strictly(out)(tiny.probe_ids()).logits, float_model(out)(tiny.probe_ids()).logits)
    groups = config_of(out)["quantization_config"]["config_groups"].values()
    assert ["input_activations" in group for group in groups] == ([False] if family == "llama" else [True, False])
    assert 0 < quantize.summary.report.checks[-1].error < 0.1


def test_fp8_takes_no_other_grid(quantize, models):
    with pytest.raises(RayquantError, match="8 bits"):
        quantize(models("llama"), format="compressed-tensors-fp8", group_size=-1, bits=4)


@pytest.mark.slow
def test_a_job_reads_its_own_int16_layout_back(quantize, tmp_path):
    """Each layer is calibrated behind those before it as they are stored, so a wrong reader would change the codes."""
    settings = {"method": "tuned", "samples": 20, "added_tokens": 0}
    source = tiny.save_model("llama", tmp_path / "source", num_hidden_layers=2)
    fast, gemm = (float_tensors(quantize(source, name, format=name, **settings)) for name in ("llm-awq", "awq"))
    assert all(torch.equal(fast[key], gemm[key]) for key in gemm)


def test_another_tools_activation_order_is_honoured():
    torch.manual_seed(0)
    scheme, codec = Scheme(4, 16, True, "float16"), FORMATS["gptq"]
    rounded, groups = round_to_nearest(torch.randn(32, 64), scheme), torch.randperm(64).int() // 16
    leaves = codec.encode(rounded, scheme) | {"g_idx": groups}
    wanted = (rounded.codes.float() - 8) * rounded.scales.float()[:, groups]
    assert torch.equal(codec.decode(leaves, codec.describe(Declaration(scheme))).dequantize(torch.float32), wanted)


@pytest.mark.parametrize("name", ["compressed-tensors", "awq", "gptq"])
def test_routers_stay_float_and_the_config_says_so(quantize, models, name):
    out = quantize(models("qwen2_moe"), method="gptq", format=name)
    tensors, config = tensors_of(out), config_of(out)["quantization_config"]
    routers = ["lm_head", "model.layers.1.mlp.gate", "model.layers.1.mlp.shared_expert_gate"]
    assert all(f"{router}.weight" in tensors for router in routers)
    assert f"model.layers.0.mlp.gate_proj.{FORMATS[name].CODES}" in tensors
    if name == "compressed-tensors":
        assert config["ignore"] == routers
    else:
        assert list(config["dynamic"]) == ["-:" + router.replace(".", "\\.") + "$" for router in routers]
        assert "random ones" in quantize.notices
    assert config.get("modules_to_not_convert", routers) == routers
    before, after = tensors_of(models("qwen2_moe")), float_tensors(out)
    assert all(distance(after[key], before[key]) < 0.3 for key in before)


def test_loaders_that_would_give_wrong_outputs_are_named_up_front(quantize, models):
    quantize(models("mixtral"), "mixtral", method="rtn", format="awq")
    assert "GPTQModel" in quantize.notices
    quantize(models("granitemoe"), "granite", method="rtn")
    assert "transformers will not load the result: it replaces quantized experts" in quantize.notices
    quantize(models("mixtral"), "default", method="rtn")
    assert "Do not load" not in quantize.notices


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_stacked_experts_are_written_one_linear_each(quantize, models, family):
    source = models(family)
    tensors = linear_tensors(quantize(source, method="rtn", calibration=None))
    prefix = f"model.layers.1.{'mlp' if family == 'gpt_oss' else 'block_sparse_moe'}.experts.3"
    assert all(f"{prefix}.{name}_proj.weight_packed" in tensors for name in ("gate", "up", "down"))
    assert max(tensor.ndim for tensor in tensors.values()) == 2
    if family == "gpt_oss":
        stacked = tensors_of(source)["model.layers.1.mlp.experts.gate_up_proj_bias"]
        assert torch.equal(tensors[f"{prefix}.up_proj.bias"], stacked[3, 1::2])


def test_everything_else_survives(quantize, tmp_path):
    source = tiny.save_model("llama", tmp_path / "source")
    extra = {
        "mtp.fc.weight": torch.randn(8, 16),
        "model.layers.4.mlp.up_proj.weight": torch.randn(8, 8).half(),
        "mtp.ids": torch.arange(3, dtype=torch.uint8),
    }
    tiny.edit_tensors(source, lambda tensors: tensors.update(extra))
    (source / "additional_chat_templates").mkdir()
    copied = ["LICENSE", "chat_template.jinja", "processor_config.json", "additional_chat_templates/tool.jinja"]
    left = ["pytorch_model.bin", "quantize_config.json", ".env"]
    for name in copied + left:
        (source / name).write_bytes(b"{}\r\n")
    out = quantize(source, method="rtn", shard_size=1, bits=8, group_size=16)
    before, after, tensors = digests(source, "*"), digests(out, "*"), tensors_of(out)
    assert all(after[name] == before[name] for name in [*copied, "tokenizer.json", "generation_config.json"])
    assert not set(left) & set(after)
    assert all(
        torch.equal(tensors[key], tensor) and tensors[key].dtype == tensor.dtype for key, tensor in extra.items()
    )
    assert all(
        is_ignored(name, config_of(out)["quantization_config"]) for name in ("mtp.fc", "model.layers.4.mlp.up_proj")
    )
    assert "lm_head.weight" not in tensors
    assert {key: value for key, value in config_of(out).items() if key != "quantization_config"} == config_of(source)
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == tensors.keys()
    assert all(str(tmp_path).encode() not in file.read_bytes() for file in out.iterdir() if file.is_file())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_sharded_sources_of_other_dtypes(quantize, tmp_path, dtype):
    tiny.make_model("mixtral", dtype).save_pretrained(tmp_path / "source", max_shard_size="500KB")
    out = quantize(tmp_path / "source", shard_size=1, bits=8)
    assert {tensor.dtype for tensor in tensors_of(out).values() if tensor.is_floating_point()} == {dtype}
    assert quantize.summary.report.checks[-1].error < 0.05
    assert dtype == torch.float16 or len(list(out.glob("*.safetensors"))) > 1
