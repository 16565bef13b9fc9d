"""The families that users bring."""

import json
import subprocess
import sys

import in_process
import pytest
import tiny
import torch
from family_checks import LISTED, TOKENS, WRAPPERS, Family
from outputs import config_of, distance, float_model, float_tensors, report_of, tensors_of
from remote_code import REMOTE_MODEL

import rayquant
from rayquant import RayquantError
from rayquant.models.hf import tables
from rayquant.models.hf.meta_model import MetaModel

UNUSUAL = ["gemma4_text", "gpt2", "kimi_linear", "llama4"]
METHODS = ["awq", "gptq", "refined"]
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 48}


def matrix(methods):
    """Every family with every method, of which each family's turn gives one to the default run."""
    return [
        pytest.param(family, method, marks=() if turn % len(methods) == place else pytest.mark.exhaustive)
        for turn, family in enumerate(LISTED)
        for place, method in enumerate(methods)
    ]


def planned(subject, **settings):
    return rayquant.plan(subject.source, **subject.settings | settings)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "method"), matrix(["refined", "awq"]))
def test_1_and_2_streaming_and_transforms_keep_the_logits(tmp_path, family, method):
    layers = Family.made(family, tmp_path).check_transforms(method)
    assert any(input_group.fold for layer in layers for input_group in layer.input_groups)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "method"), matrix(METHODS))
def test_3_every_token_and_tensor_is_accounted_for(tmp_path, family, method):
    layers = Family.made(family, tmp_path).check_accounts(method).planner.model_info.layers
    expected = {"deepseek_v4": {"self_attn.o_a_proj"}, "nemotron_h": {"mixer.fc2_latent_proj"}}
    assert {name for layer in layers for name in layer.skipped} == expected.get(family, set())


LOAD_ELSEWHERE = """
import sys, torch, transformers
ids = torch.load(sys.argv[1])
for folder in sys.argv[2:]:
    wrapped = hasattr(transformers.AutoConfig.from_pretrained(folder), "text_config")
    factory = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    try:
        result = factory.from_pretrained(folder)(input_ids=ids, use_cache=False).logits.detach()
    except Exception as error:
        result = repr(error)
    torch.save(result, folder + ".logits")
assert "rayquant" not in sys.modules
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("methods", [["awq"], ["gptq", "refined"]], ids="-".join)
def test_4_transformers_loads_what_we_meant_or_the_plan_says_that_it_will_not(tmp_path, methods):
    pytest.importorskip("compressed_tensors")
    cases = []
    for family in LISTED:
        subject = Family.made(family, tmp_path / family, torch.bfloat16)
        for method in methods:
            out = subject.folder / method
            done = in_process.quantize(subject.source, out, **subject.settings, method=method)
            is_warned = any("transformers" in caution for caution in done.planner.cautions())
            cases.append((out, subject.logits_of(float_model(out)), is_warned))
    torch.save(subject.ids, tmp_path / "ids.pt")
    command = [sys.executable, "-c", LOAD_ELSEWHERE, tmp_path / "ids.pt", *(out for out, *_ in cases)]
    subprocess.run(command, check=True, capture_output=True)
    surprises = {}
    for out, wanted, is_warned in cases:
        loaded = torch.load(f"{out}.logits")
        outcome = loaded if isinstance(loaded, str) else distance(loaded, wanted)
        if (not isinstance(outcome, str) and outcome < 0.01) == is_warned:
            surprises[out.parent.name] = outcome
    assert not surprises


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [pytest.param(one, marks=() if one in UNUSUAL else pytest.mark.exhaustive) for one in LISTED]
)
def test_self_sampling_training_and_eval(tmp_path, family):
    subject, out = Family.made(family, tmp_path), tmp_path / "out"
    checks = subject.settings["eval_text"]
    settings = {"method": "tuned", "samples": 3, "seq_len": 16, "group_size": 16, "eval_text": checks}
    done = in_process.quantize(subject.source, out, **settings, max_check_error=9)
    assert done.summary.tokens == 3 * 16
    subject.check_divergence(out, in_process.evaluate(subject.source, out, text=checks).scores.kl)


@pytest.mark.parametrize(
    ("family", "reason"),
    [("granitemoe", "experts with random"), ("gpt2", "Conv1D"), ("kimi_linear", "merge"), ("falcon", "initialisation")],
)
def test_the_plan_names_the_loader_that_will_not_take_the_result(tmp_path, family, reason):
    assert reason in planned(Family.made(family, tmp_path)).engines["transformers"]


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrapper_keeps_its_tower_and_its_architecture(tmp_path, family):
    subject, out = Family.made(family, tmp_path, torch.bfloat16), tmp_path / "out"
    in_process.quantize(subject.source, out, **subject.settings, method="rtn")
    before, after = tensors_of(subject.source), tensors_of(out)
    tower = [key for key in before if "language_model" not in key and "lm_head" not in key]
    assert tower or family == "gemma4"
    assert all(torch.equal(after[key].view(torch.uint8), before[key].view(torch.uint8)) for key in tower)
    config = config_of(out)
    del config["quantization_config"]
    for part in (config, config["text_config"]):
        part.pop("transformers_weights", None)
    assert config == config_of(subject.source)


def test_gemma4_with_experts_beside_its_dense_block(tmp_path):
    subject = Family.made("gemma4_text", tmp_path, **GEMMA4_EXPERTS, hidden_size_per_layer_input=0)
    assert all(layer.expert_input_group.fold for layer in subject.check_transforms("refined"))
    subject.check_accounts("refined")


def _without_prefix(tensors):
    for key in list(tensors):
        tensors[key.removeprefix("transformer.")] = tensors.pop(key)


def _released_layers(tensors):
    for key in [key for key in tensors if key.startswith("language_model.")]:
        tensors[key.replace(".blocks.", ".layers.")] = tensors.pop(key)


def _input_major_stacks(tensors):
    for key in [key for key in tensors if ".experts." in key and tensors[key].shape[1:] in ((96, 64), (64, 48))]:
        tensors[key] = tensors[key].mT.contiguous()


def _stacked(tensors):
    for prefix in [key.removesuffix(".0.up_proj.weight") for key in tensors if key.endswith(".0.up_proj.weight")]:
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{name}_proj.weight") for expert in range(8)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt2", _without_prefix),
        ("qwen3_vl_moe", _input_major_stacks),
        ("qwen3_5_moe", _stacked),
        ("kimi_k25", _released_layers),
    ],
)
def test_other_layouts_than_save_pretrained_writes(tmp_path, family, change):
    source = tiny.save_model(family, tmp_path / "source", torch.float32)
    before = {key: tensor.shape for key, tensor in tensors_of(source).items()}
    tiny.edit_tensors(source, change)
    assert before != {key: tensor.shape for key, tensor in tensors_of(source).items()}
    subject = Family(source, tmp_path)
    subject.check_transforms("awq")
    subject.check_accounts("gptq")


def test_a_float_conv1d_keeps_its_orientation(tmp_path):
    subject = Family.made("gpt2", tmp_path)
    subject.check_accounts("awq", rules=[{"match": "*.c_fc", "keep": "float"}])
    assert tensors_of(tmp_path / "awq")["transformer.h.0.mlp.c_fc.weight"].shape == (64, 256)


def test_a_huge_table_stays_on_the_cpu(monkeypatch):
    """The meta device stands in for a GPU."""
    monkeypatch.setattr(tables, "HUGE_VALUES", 256 * 64)
    meta_model = MetaModel(
        tiny.config_of("gemma4_text", hidden_size_per_layer_input=32), torch.float32, torch.device("meta")
    )
    table = meta_model.model.model.embed_tokens_per_layer
    assert tables.device_for(meta_model.embedding, meta_model.device).type == "meta"
    assert tables.device_for(table, meta_model.device).type == table.embed_scale.device.type == "cpu"
    table.weight = torch.nn.Parameter(torch.ones(table.weight.shape))
    assert table(torch.tensor([[3, 4]])).is_meta


def test_code_that_comes_with_a_model_runs_only_when_trusted(remote_source, tmp_path):
    with pytest.raises(RayquantError, match="--trust-remote-code"):
        rayquant.plan(remote_source, method="rtn")
    assert not (tmp_path / "ran").exists()
    subject = Family(remote_source, tmp_path, trust_remote_code=True)
    subject.check_transforms("refined")
    subject.check_accounts("awq")
    assert (tmp_path / "awq" / "modeling_home.py").read_text() == REMOTE_MODEL


def test_a_family_that_transformers_has_needs_no_code(remote_source, tmp_path):
    (remote_source / "config.json").write_text(json.dumps(config_of(remote_source) | {"model_type": "llama"}))
    rayquant.plan(remote_source, method="rtn", trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return Family.made("qwen3_moe", tmp_path_factory.mktemp("moe"), num_hidden_layers=2)


def expert_rows(moe, out, **settings):
    in_process.quantize(moe.source, out, **moe.settings | settings)
    return [row for row in report_of(out) if row["expert"] is not None]


@pytest.mark.parametrize("method", [*METHODS, "tuned"])
def test_starved_experts_can_stay_float(moe, tmp_path, method):
    settings = {"starved_experts": "float", "format": "gptq", "min_expert_tokens": TOKENS // 5, "added_tokens": 0}
    done = in_process.quantize(moe.source, tmp_path, **moe.settings, method=method, **settings)
    rows, stored = [row for row in report_of(tmp_path) if row["expert"] is not None], tensors_of(tmp_path)
    starved = {row["module"] for row in rows if row["tokens"] < TOKENS // 5}
    assert set() < starved < {row["module"] for row in rows}
    assert {row["module"] for row in rows if row["fallback"].startswith("left float")} == starved
    assert {row["module"] for row in rows if f"{row['module']}.weight" in stored} == starved
    rules = config_of(tmp_path)["quantization_config"]["dynamic"]
    assert {row["module"] for row in rows if f"-:{row['module']}$".replace(".", r"\.") in rules} == starved
    assert all((row["error"] < 1e-6) == (row["module"] in starved) for row in rows if row["tokens"])
    moe.check_divergence(tmp_path, done.summary.report.scores.kl)


def test_float_experts_are_refused_where_no_loader_takes_them(moe):
    with pytest.raises(RayquantError, match="Only GPTQModel loads float experts"):
        planned(moe, starved_experts="float")
    engines = planned(moe, starved_experts="float", format="gptq").engines
    assert [name for name, reason in engines.items() if not reason] == ["GPTQModel"]


@pytest.mark.parametrize("method", ["awq", "refined"])
def test_a_starved_expert_can_end_the_job(moe, tmp_path, method):
    with pytest.raises(RayquantError, match=r"expert \d is starved, with \d+ tokens, under 200"):
        expert_rows(moe, tmp_path / "own", method=method, starved_experts="fail", min_expert_tokens=200)
    assert not (tmp_path / "own" / "config.json").exists()
    settings = {"starved_experts": "fail", "min_expert_tokens": 200, "calibration_top_k": "all"}
    assert not any(row["fallback"] for row in expert_rows(moe, tmp_path / "all", method=method, **settings))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("top_k", "experts"), [(5, 5), ("all", 8)])
def test_calibration_can_reach_more_experts_under_the_cap(moe, tmp_path, method, top_k, experts):
    rows = expert_rows(moe, tmp_path, method=method, calibration_top_k=top_k, max_expert_tokens=100)
    downs = [row for row in rows if row["module"].endswith("down_proj")]
    assert sum(row["tokens"] for row in downs) == 2 * experts * TOKENS
    assert all(row["kept_tokens"] == min(100, row["tokens"]) for row in downs)


@pytest.mark.parametrize("top_k", [5, "all"])
def test_activations_keep_the_models_own_routing(moe, tmp_path, top_k):
    """awq calibrates the dense linears on the source's activations, which would show any other routing."""
    outs = tmp_path / "own", tmp_path / "wider"
    for out, settings in zip(outs, ({}, {"calibration_top_k": top_k}), strict=True):
        expert_rows(moe, out, method="awq", **settings)
    own, wider = map(float_tensors, outs)
    changed = [key for key in own if not torch.equal(own[key], wider[key])]
    assert changed
    assert all(".experts." in key for key in changed)


def test_a_top_k_that_cannot_be_had_is_refused(moe, tmp_path):
    with pytest.raises(RayquantError, match="less than the model's own 2"):
        planned(moe, calibration_top_k=1)
    with pytest.raises(RayquantError, match="a number of experts, or 'all'"):
        planned(moe, calibration_top_k="most")
    with pytest.raises(RayquantError, match="router of layer 0 cannot be made to choose 4"):
        planned(Family.made("deepseek_v4", tmp_path), calibration_top_k=4)
