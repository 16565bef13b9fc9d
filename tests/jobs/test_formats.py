import json

import pytest
import tiny
import torch
from outputs import (
    config_of,
    digests,
    distance,
    float_model,
    float_tensors,
    is_ignored,
    linear_tensors,
    load_strictly,
    tensors_of,
)

from rayquant import RayquantError
from rayquant.formats.registry import FORMATS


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


@pytest.mark.exhaustive
def test_a_job_reads_its_own_int16_layout_back(quantize, tmp_path):
    """Each layer is calibrated behind those before it as they are stored, so a wrong reader would change the codes."""
    settings = {"method": "tuned", "samples": 20, "added_tokens": 0}
    source = tiny.save_model("llama", tmp_path / "source", num_hidden_layers=2)
    fast, gemm = (float_tensors(quantize(source, name, format=name, **settings)) for name in ("llm-awq", "awq"))
    assert all(torch.equal(fast[key], gemm[key]) for key in gemm)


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
