"""The packed linear, row projection, `load` and `generate`."""

import json

import pytest
import tiny
import torch
import transformers
from commands import Command
from family_checks import LISTED
from in_process import job_done
from outputs import distance, float_model, float_tensors, report_of
from safetensors.torch import save_file

import rayquant
from rayquant import RayquantError
from rayquant.formats.checkpoint import Checkpoint
from rayquant.models.hf import tables
from rayquant.models.hf.meta_model import MetaModel
from rayquant.pipeline.planning.model_info import checkpoint_of
from rayquant.pipeline.source import Source
from rayquant.runtime.linear import PackedLinear
from rayquant.runtime.loading import load_model


def rounded(family, folder, **settings):
    source = tiny.save_model(family, folder / "source", torch.float32)
    with job_done(source, folder / "out", method="rtn", **settings):
        return folder / "out"


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=tiny.probe_ids().to(model.device)).logits.cpu()


QUICK = ["gpt2", "gpt_oss", "llama4"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(("mixtral", {"format": name, "group_size": 64}) for name in ("awq", "gptq", "llm-awq")),
        ("llama", {"format": "compressed-tensors-fp8"}),
        ("mixtral", {"scheme": "MXFP4A16"}),
        ("llama", {"bits": 3, "asymmetric": True, "format": "gptq"}),
        *(pytest.param(name, {}, marks=() if name in QUICK else pytest.mark.exhaustive) for name in LISTED),
    ],
)
def test_a_loaded_model_stays_packed_and_gives_the_decoded_models_logits(tmp_path, family, settings):
    out = rounded(family, tmp_path, **settings)
    model = rayquant.load(out)
    assert distance(logits_of(model), logits_of(float_model(out))) < 1e-3
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    packed = sum(isinstance(module, PackedLinear) for module in model.modules())
    assert packed == len(report_of(out)) > 0
    assert model.generate(tiny.probe_ids()[:1, :5].to(model.device), min_new_tokens=3, max_new_tokens=3).shape == (1, 8)


def test_an_adapter_is_applied_as_peft_scales_it(tmp_path):
    out, folder = rounded("mixtral", tmp_path), tmp_path / "adapter"
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}))
    modules = ["model.layers.0.self_attn.o_proj", "model.layers.1.block_sparse_moe.experts.2.w1", "lm_head"]
    weights, pairs = float_tensors(out), {}
    for module in modules:
        rows, columns = weights[f"{module}.weight"].shape
        down, up = torch.randn(4, columns) / 20, torch.randn(rows, 4) / 20
        pairs |= {f"base_model.model.{module}.lora_A.weight": down, f"base_model.model.{module}.lora_B.weight": up}
        weights[f"{module}.weight"] = weights[f"{module}.weight"] + 2 * up @ down
    save_file(pairs, folder / "adapter_model.safetensors")
    tiny.edit_tensors(tmp_path / "source", lambda tensors: tensors.update(weights))
    assert distance(logits_of(rayquant.load(out, adapter=folder)), logits_of(float_model(tmp_path / "source"))) < 1e-4
    save_file(
        {key.replace("lm_head", "absent"): one for key, one in pairs.items()}, folder / "adapter_model.safetensors"
    )
    with pytest.raises(RayquantError, match="is for absent, which is not a linear"):
        rayquant.load(out, adapter=folder)


def test_generate_streams_what_the_decoded_model_would_write(tmp_path):
    out, pieces = rounded("llama", tmp_path), []
    wanted = float_model(out).generate(torch.tensor([[1, 5, 9]]), max_new_tokens=6, do_sample=False)[0, 3:]
    text = rayquant.generate(out, "w5 w9", max_tokens=6, on_text=pieces.append)
    assert text.split() == [f"w{token}" for token in wanted.tolist()]
    assert len([piece for piece in pieces if piece]) > 1
    sampled = [rayquant.generate(out, "w5", max_tokens=6, temperature=5, seed=seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    with pytest.raises(RayquantError, match="no chat template"):
        rayquant.generate(out, "w5", chat=True)
    with pytest.raises(RayquantError, match="The prompt has 301 tokens"):
        rayquant.generate(out, "w5 " * 300)
    command = Command("generate", out, "w5 w9", "--max-tokens", 6)
    assert (command.finish(), command.stdout) == (0, f"{text}\n")


def test_a_loaded_model_is_not_saved_in_a_form_that_nothing_reads(tmp_path):
    model = rayquant.load(rounded("mixtral", tmp_path))
    for part in (model, model.model):
        with pytest.raises(RayquantError, match="rayquant export"):
            part.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_loading_leaves_the_warnings_of_transformers_on(tmp_path):
    out = rounded("llama", tmp_path)
    transformers.logging.set_verbosity_warning()
    rayquant.load(out)
    rayquant.generate(out, "w5", max_tokens=1)
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_huge_embedding_is_on_the_models_device(models, monkeypatch, family):
    """The meta device stands in for a GPU."""
    read, device = Checkpoint.read, torch.device("meta")
    monkeypatch.setattr(tables, "HUGE_VALUES", 100)
    monkeypatch.setattr(Checkpoint, "read", lambda self, key, to, dtype: read(self, key, tables.CPU, dtype).to(to))
    meta_model = MetaModel(tiny.config_of(family), torch.bfloat16, device)
    model = load_model(meta_model, checkpoint_of(Source.open(models(family), download=False)), {})
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {model.device} == {device}
    assert model.get_input_embeddings()(tiny.probe_ids().to(device)).device == device
