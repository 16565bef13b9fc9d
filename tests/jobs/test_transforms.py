"""ParoQuant's rotations, QQQ's int8 activations and EoRA's adapter, from the maths to a loaded model."""

import json
from dataclasses import replace

import in_process
import pytest
import tiny
import torch
from outputs import config_of, digests, distance, load_strictly, report_of, tensors_of
from safetensors.torch import load_file
from torch.nn.functional import linear

import rayquant
from rayquant import RayquantError
from rayquant.kernels.quantizers.activations import InputRounding
from rayquant.kernels.quantizers.quantized import LowRank
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.kernels.rotation import Rotation, rotate, times_blocks
from rayquant.methods import eora, paroquant, refined
from rayquant.methods.base import Problem
from rayquant.methods.rtn import round_to_nearest
from rayquant.methods.statistics import Statistics
from rayquant.runtime.linear import PackedLinear
from rayquant.runtime.weights import integer_weight


def random_rotation(columns=128, width=32, rounds=3):
    torch.manual_seed(0)
    pairs = torch.rand(rounds, columns // width, width).argsort(-1).flatten(1).short()
    return Rotation(pairs, torch.randn(rounds, columns // 2).half(), (torch.rand(columns) + 0.5).half(), width)


def with_outliers(rows=192, columns=128):
    """Weights, and inputs whose channels are correlated. Both have a few large columns."""
    torch.manual_seed(0)
    weight, inputs = torch.randn(rows, columns), torch.randn(4096, columns) @ (torch.eye(columns) + 0.05)
    weight[:, 5::40] *= 6
    inputs[:, 3::50] *= 60
    return weight, inputs


def test_a_rotation_is_its_pairs_turned_one_by_one():
    rotation, inputs = random_rotation(), torch.randn(5, 128)
    wanted = inputs * rotation.scales
    for pairs, angles in zip(rotation.pairs.tolist(), rotation.angles.float(), strict=True):
        for pair, angle in enumerate(angles):
            i, j = (2 * pair // 32 * 32 + member for member in pairs[2 * pair : 2 * pair + 2])
            a, b = wanted[:, i].clone(), wanted[:, j].clone()
            wanted[:, i], wanted[:, j] = a * angle.cos() + b * angle.sin(), b * angle.cos() - a * angle.sin()
    assert distance(rotate(inputs, rotation.scales, *rotation.by_channel()), wanted) < 1e-6
    assert distance(times_blocks(inputs, rotation.for_inputs()), wanted) < 1e-6
    weight = torch.randn(7, 128)
    assert distance(rotation.undone(turned := times_blocks(weight, rotation.for_weights())), weight) < 1e-6
    assert distance(linear(wanted, turned), linear(inputs, weight)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_linear_rotates_first_and_passes_gradients(dtype):
    codes = replace(round_to_nearest(torch.randn(64, 128), Scheme(4, 32, False)), rotation=random_rotation())
    adapter = LowRank(torch.randn(4, 128) / 4, torch.randn(64, 4) / 4)
    module = PackedLinear(integer_weight(codes, 4, torch.float32), torch.float32, None, adapter).to(dtype)
    weight, close = replace(codes, correction=adapter).dequantize(torch.float32), 2e-2 if dtype.itemsize == 2 else 1e-5
    inputs = torch.randn(2, 3, 128, dtype=dtype, requires_grad=True)
    assert distance(module.weight.detach(), weight) < close
    assert distance(module(inputs).detach(), linear(inputs.detach().float(), weight)) < close
    assert distance(torch.autograd.grad(module(inputs).sum(), inputs)[0][0, 0], weight.sum(0)) < close
    assert module(inputs[:0]).shape == (0, 3, 64)


def test_rotations_lower_the_error_that_the_solver_leaves():
    weight, inputs = with_outliers()
    problem = Problem(weight[None], Statistics.of(inputs), Scheme(4, 64, False, "float16", rotations=8), 0.1)
    plain, rotated = (
        distance(linear(inputs, method.solve(problem).weight.dequantize(torch.float32)[0]), linear(inputs, weight))
        for method in (refined, paroquant)
    )
    assert rotated < 0.6 * plain


def test_channel_scales_allow_for_int8_activations():
    (weight, inputs), errors = with_outliers(), []
    for activations in (None, "int8"):
        scheme = Scheme(8, -1, True, "float32", activations=activations)
        scales = refined.channel_scales(Problem(weight[None], Statistics.of(inputs), scheme, 0.1), lambda s: s)[0]
        rounded = round_to_nearest(weight * scales, scheme).dequantize(torch.float32)
        errors.append(distance(linear(InputRounding("int8")(inputs / scales), rounded), linear(inputs, weight)))
    assert errors[1] < 0.95 * errors[0]
    assert not InputRounding("int8")(torch.zeros(1, 8)).any()


def test_two_levels_give_int8_weights_near_the_plain_ones():
    weight, scheme = with_outliers(columns=256)[0], Scheme(4, 128, True, "float32")
    plain, split = (round_to_nearest(weight, replace(scheme, grid=grid)) for grid in ("integer", "qqq"))
    levels = split.dequantize(torch.float32) / split.row_scales
    assert torch.allclose(levels, levels.round(), atol=1e-4)
    assert (levels.abs().amax(1).round() == 127).all()
    assert distance(split.dequantize(torch.float32), plain.dequantize(torch.float32)) < 0.02


def test_the_correction_is_near_the_best_of_its_rank():
    (error, inputs), rank = with_outliers(), 8
    found = eora.correction(error, inputs.T @ inputs, rank, torch.float32)
    least = torch.linalg.svdvals(linear(inputs, error))[rank:].norm()
    assert least <= linear(inputs, error - found.up @ found.down).norm() < 1.03 * least
    for lacking, gram in ((error[:4], inputs.T @ inputs), (0 * error, 0 * inputs.T @ inputs)):
        found = eora.correction(lacking, gram, rank, torch.float32)
        assert len(found.down) == rank
        assert torch.allclose(found.up @ found.down, lacking, atol=1e-3)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root, wide = tmp_path_factory.mktemp("wide"), {"hidden_size": 256, "num_hidden_layers": 2}
    own = {"llama": {"intermediate_size": 128}, "mixtral": {"num_local_experts": 4}}
    tiny.save_rows(root / "rows.jsonl", tiny.random_rows()[:12])
    tiny.save_rows(root / "probe.jsonl", tiny.probe_ids().tolist())
    for family, sizes in own.items():
        tiny.save_model(family, root / family, torch.float32, **wide | sizes)
    return root


def quantized(sources, family, out, **settings):
    in_process.quantize(sources / family, out, calibration=sources / "rows.jsonl", **settings)
    return out


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=tiny.probe_ids().to(model.device)).logits.cpu()


def kl_of(source, model):
    wanted, found = (logits_of(one)[:, :-1].log_softmax(-1) for one in (load_strictly(source), model))
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"method": "paroquant", "krot": 4, "adapter_rank": 4, "train": True}),
        ("llama", {"method": "paroquant", "rules": [{"match": "*.o_proj", "method": "gptq"}]}),
        ("mixtral", {"method": "qqq", "train": True}),
        ("llama", {"method": "qqq", "group_size": -1}),
        ("mixtral", {"method": "qqq", "format": "compressed-tensors"}),
    ],
)
def test_the_job_eval_and_the_loaded_model_agree(sources, tmp_path, family, settings):
    probe = sources / "probe.jsonl"
    done = in_process.quantize(
        sources / family, tmp_path, calibration=sources / "rows.jsonl", eval_text=probe, **settings
    )
    scores, model = in_process.evaluate(sources / family, tmp_path, text=probe).scores, rayquant.load(tmp_path)
    assert done.summary.report.scores.kl == pytest.approx(scores.kl, rel=1e-4)
    assert kl_of(sources / family, model) == pytest.approx(scores.kl, rel=0.03)
    assert scores.kl < 0.02
    assert done.planner.output_spec.tensors.total_bytes == sum(
        tensor.nbytes for file in tmp_path.rglob("*.safetensors") for tensor in load_file(file).values()
    )
    linears = {name: one for name, one in model.named_modules() if isinstance(one, PackedLinear)}
    for name, module in linears.items():
        is_exempt = ("o_proj" in name and "rules" in settings) or ("experts" in name and "format" in settings)
        wanted = None if is_exempt else settings["method"]
        assert (bool(module.packed.rotation), bool(module.input_rounding)) == (wanted == "paroquant", wanted == "qqq")
    with pytest.raises(RayquantError, match="activations, which"):
        rayquant.export(tmp_path, tmp_path.with_name("exported"), format="gptq")


def test_eval_counts_the_rounding_of_activations(sources, tmp_path):
    out = quantized(sources, "llama", tmp_path / "out", method="qqq")
    rayquant.export(out, tmp_path / "dense", format="dense")
    probe = sources / "probe.jsonl"
    rounded, plain = (in_process.evaluate(sources / "llama", one, text=probe) for one in (out, tmp_path / "dense"))
    assert rounded.layers[0].error > 1.001 * plain.layers[0].error


@pytest.mark.parametrize(("family", "method"), [("llama", "rtn"), ("mixtral", "gptq")])
def test_an_adapter_lowers_the_error_and_goes_wherever_the_checkpoint_does(sources, tmp_path, family, method):
    settings, source = {"method": method, "bits": 3, "group_size": 64}, sources / family
    plain = quantized(sources, family, tmp_path / "plain", **settings)
    out = quantized(sources, family, tmp_path / "out", adapter_rank=32, **settings)
    assert tensors_of(out).keys() == tensors_of(plain).keys()
    assert config_of(out) == config_of(plain)
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert (config["peft_type"], config["r"], config["lora_alpha"]) == ("LORA", 32, 32)
    assert load_file(out / "adapter/adapter_model.safetensors").keys() == {
        f"base_model.model.{row['module']}.lora_{letter}.weight" for row in report_of(out) for letter in "AB"
    }
    assert kl_of(source, model := rayquant.load(out)) < 0.85 * kl_of(source, rayquant.load(plain))
    assert torch.equal(logits_of(rayquant.load(out, adapter=out / "adapter")), logits_of(model))
    rayquant.export(out, tmp_path / "dense", format="dense")
    assert distance(logits_of(load_strictly(tmp_path / "dense")), logits_of(model)) < 1e-4
    rayquant.export(out, tmp_path / "same", format="compressed-tensors")
    assert digests(tmp_path / "same", "adapter_*") == digests(out, "adapter_*")


@pytest.mark.slow
def test_a_resumed_job_gives_the_same_rotations_and_adapter(sources, tmp_path):
    settings = {"method": "paroquant", "adapter_rank": 4, "krot": 1}
    whole = quantized(sources, "llama", tmp_path / "whole", **settings)
    quantized(sources, "llama", tmp_path / "resumed", stop_after_layer=0, **settings)
    resumed = quantized(sources, "llama", tmp_path / "resumed", **settings)
    assert len(digests(whole, "*.safetensors")) == 2
    assert digests(resumed, "*.safetensors") == digests(whole, "*.safetensors")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "paroquant", "format": "awq"}, "only in the paroquant format"),
        ({"method": "paroquant", "bits": 3}, "holds only 4 bits"),
        ({"method": "paroquant", "group_size": -1}, "rotates groups of 16, 32, 64, 128"),
        ({"method": "qqq", "asymmetric": True}, "symmetric 4-bit"),
        ({"method": "qqq", "group_size": 64}, "group size of 128 or -1"),
        ({"method": "gptq", "train": True}, "training needs"),
        ({"format": "compressed-tensors-fp8", "adapter_rank": 8}, "rounded to integers"),
    ],
)
def test_what_does_not_go_together_is_refused(sources, settings, message):
    with pytest.raises(RayquantError, match=message):
        rayquant.plan(sources / "llama", **settings)
