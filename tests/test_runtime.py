"""The packed linear, row projection, `load` and `generate`."""

import json

import pytest
import tiny
import torch
import transformers
from commands import Command
from in_process import job_done
from outputs import distance, float_model, float_tensors, report_of
from safetensors.torch import save_file
from test_families import LISTED
from torch.nn.functional import linear

import rayquant
from rayquant import RayquantError
from rayquant.formats.checkpoint import Checkpoint
from rayquant.kernels.quantizers.quantized import LowRank
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.rtn import round_to_nearest
from rayquant.models.hf import tables
from rayquant.models.hf.meta_model import MetaModel
from rayquant.pipeline.planning.model_info import checkpoint_of
from rayquant.pipeline.source import Source
from rayquant.runtime.linear import PackedLinear
from rayquant.runtime.loading import load_model
from rayquant.runtime.weights import Int4Weight, integer_weight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANGES = [(0, 200), (0, 64), (3, 70), (64, 192), (130, 131), (199, 200), (7, 7)]
CLOSE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def packed_linear(bits, group_size, dtype):
    """With a bias and an adapter, and its float weight."""
    torch.manual_seed(0)
    codes = round_to_nearest(torch.randn(200, 256, device=DEVICE), Scheme(bits, group_size, False))
    bias, down, up = (torch.randn(shape, device=DEVICE).to(dtype) / 4 for shape in ([200], [4, 256], [200, 4]))
    module = PackedLinear(integer_weight(codes, bits, dtype), dtype, bias, LowRank(down, up))
    return module, codes.dequantize(torch.float32)


@pytest.mark.parametrize("dtype", CLOSE)
@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, 128), (4, -1), (4, 16), (3, 64), (8, -1)])
def test_any_leading_dimensions_and_any_rows(bits, group_size, dtype):
    module, weight = packed_linear(bits, group_size, dtype)
    assert DEVICE == "cuda" or isinstance(module.packed, Int4Weight) == (bits == 4 and group_size != 16)
    weight += module.lora_B.float() @ module.lora_A.float()
    assert distance(module.weight.detach(), weight.detach()) < CLOSE[dtype]
    for leading in ([], [2, 3], [300], [0], [2, 0]):
        inputs = torch.randn(*leading, 256, device=DEVICE).to(dtype)
        wanted = linear(inputs.float(), weight, module.bias.float())
        for start, stop in RANGES:
            found = rayquant.project_rows(module, inputs, start, stop) if stop - start < 200 else module(inputs)
            assert (found.shape, found.dtype) == (wanted[..., start:stop].shape, dtype)
            assert torch.allclose(found.float(), wanted[..., start:stop], atol=60 * CLOSE[dtype])


@pytest.mark.parametrize("bits", [3, 4])
def test_gradients_reach_the_input_and_the_adapter(bits):
    module, weight = packed_linear(bits, 64, torch.float32)
    inputs = torch.randn(2, 5, 256, device=DEVICE, requires_grad=True)
    leaves, plain = (inputs, module.lora_A, module.lora_B), weight + module.lora_B @ module.lora_A
    found = torch.autograd.grad(rayquant.project_rows(module, inputs, 3, 150).square().sum(), leaves)
    wanted = torch.autograd.grad(linear(inputs, plain, module.bias)[..., 3:150].square().sum(), leaves)
    assert all(distance(*pair) < 1e-4 for pair in zip(found, wanted, strict=True))


def test_rows_of_a_dense_linear_and_ranges_that_do_not_exist():
    module, inputs = torch.nn.Linear(16, 10), torch.randn(3, 16)
    assert torch.allclose(rayquant.project_rows(module, inputs, 2, 9), module(inputs)[:, 2:9], atol=1e-6)
    for start, stop in [(-1, 3), (4, 3), (0, 11)]:
        with pytest.raises(RayquantError, match="not among the linear's 10"):
            rayquant.project_rows(module, inputs, start, stop)


@pytest.mark.parametrize(
    ("qtype", "dtype", "columns", "kind"),
    [
        ("qint2", torch.float32, 256, "WeightQBitsTensor"),
        ("qint4", torch.float32, 192, "WeightQBitsTensor"),
        ("qint4", torch.float16, 100, "WeightQBitsTensor"),
        ("qint4", torch.bfloat16, 256, "TinyGemmWeightQBitsTensor"),
    ],
)
def test_rows_of_optimum_quantos_weights(qtype, dtype, columns, kind):
    quanto = pytest.importorskip("optimum.quanto")
    torch.manual_seed(0)
    rows = 208 if "Tiny" in kind else 203
    model = torch.nn.Sequential(torch.nn.Linear(columns, rows, dtype=dtype))
    quanto.quantize(model, weights=getattr(quanto, qtype))
    quanto.freeze(model)
    assert type(model[0].weight).__name__ == kind
    inputs = torch.randn(2, 3, columns, dtype=dtype)
    with torch.no_grad():
        wanted = model(inputs)
        for start, stop in [*RANGES, (100, rows)]:
            found = rayquant.project_rows(model[0], inputs, start, stop)
            assert torch.allclose(found, wanted[..., start:stop], atol=CLOSE[dtype])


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
        *(pytest.param(name, {}, marks=() if name in QUICK else pytest.mark.slow) for name in LISTED),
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
