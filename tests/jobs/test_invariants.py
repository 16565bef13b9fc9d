"""Invariants 1 to 4 of docs/architecture.md, on tiny models. cluster/test_same_bytes.py has the fifth."""

import subprocess
import sys

import pytest
import tiny
import torch
from outputs import (
    config_of,
    distance,
    float_model,
    float_tensors,
    load_strictly,
    report_of,
    tensors_of,
)

import rayquant
from rayquant.models.discovery.discover import discover
from rayquant.models.forward.experts import ExpertGroup, expert_sums
from rayquant.models.forward.partial import Layer, ShardRun
from rayquant.models.hf.meta_model import MetaModel, install


def router_logits(model):
    found = []
    for name, module in model.named_modules():
        if name.endswith((".gate", ".router")):
            module.register_forward_hook(lambda router, args, _: found.append(args[0] @ router.weight.T))
    return model(tiny.probe_ids()).logits, found


@pytest.mark.parametrize("method", ["awq", "refined"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_1_transforms_keep_logits_and_routing(quantize, models, family, method):
    source = models(family, torch.float32)
    out = quantize(source, method=method, rounding=False)
    (wanted, wanted_routes), (found, routes) = router_logits(load_strictly(source)), router_logits(float_model(out))
    assert distance(found, wanted) < 1e-4
    assert all(distance(*pair) < 1e-4 for pair in zip(routes, wanted_routes, strict=True))
    before, after = tensors_of(source), tensors_of(out)
    changed = [key for key in before.keys() & after.keys() if distance(after[key], before[key]) > 0.01]
    assert changed, "no transform was applied, so nothing was shown"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_2_layer_by_layer_equals_the_models_own_forward(family):
    model, ids = tiny.make_model(family), tiny.probe_ids()
    meta_model = MetaModel(model.config, torch.float32, torch.device("cpu"))
    weights = model.state_dict()
    install(meta_model.model, {name: weights[name] for name in meta_model.non_layer_names()})
    value = meta_model.embed(ids)
    for index, structure in enumerate(discover(meta_model)):
        layer, original = meta_model.blank_layer(index), model.model.layers[index]
        install(layer, {name: tensor for name, tensor in original.state_dict().items() if ".experts." not in name})
        run, total = ShardRun(Layer(layer, structure), [meta_model.call(index, ids, value)]), None
        for input_group in structure.input_groups:
            assert run.input_of(input_group.input_module).shape == (ids.numel(), input_group.columns)
        if experts := structure.experts:
            module = original.get_submodule(experts.module)
            halves = range(experts.count // 2), range(experts.count // 2, experts.count)
            groups = [
                ExpertGroup.from_stacks(module, h, lambda n, h=h, m=module: m.get_parameter(n)[h]) for h in halves
            ]
            (total,) = expert_sums([run.expert_call()], groups)
        (value,) = run.outputs(total)
    assert distance(meta_model.logits(ids, value), model(ids).logits) < 1e-5


@pytest.mark.parametrize("family", ["llama", "qwen2", "deepseek_v3", "gpt_oss"])
def test_2_actors_give_the_models_own_perplexity(models, family, tmp_path):
    source, ids = models(family, torch.float32), tiny.probe_ids()
    text = tiny.save_rows(tmp_path / "rows.jsonl", ids.tolist())
    scores = rayquant.evaluate(source, source, text=text, workers=2).scores
    logits = load_strictly(source)(ids).logits
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    assert scores.source_ppl == pytest.approx(loss.exp().item(), rel=1e-5)
    assert (scores.kl, scores.top1) == (0, 1)


@pytest.mark.parametrize("method", ["awq", "gptq", "refined"])
@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_3_every_token_and_tensor_is_accounted_for(quantize, models, family, method):
    source, tokens = models(family), sum(map(len, tiny.random_rows()))
    out = quantize(source, method=method, workers=2)
    report, before, after = report_of(out), tensors_of(source), float_tensors(out)
    assert quantize.summary.tokens == tokens
    assert {(row["tokens"], row["kept_tokens"]) for row in report if row["expert"] is None} == {(tokens, tokens)}
    routed = [row for row in report if row["expert"] is not None and row["module"].endswith("down_proj")]
    assert sum(row["tokens"] for row in routed) == (2 * tokens if "moe" in family else 0)
    assert all(row["kept_tokens"] == row["tokens"] for row in routed)
    assert all((row["solved_tokens"] < row["tokens"]) == (row["tokens"] >= 1024) for row in routed)
    assert {key: tensor.shape for key, tensor in after.items()} == {key: t.shape for key, t in before.items()}
    ignored = config_of(out)["quantization_config"]["ignore"]
    matrices = {key.removesuffix(".weight") for key, tensor in before.items() if tensor.ndim == 2}
    assert sorted(row["module"] for row in report) == sorted(matrices - {"model.embed_tokens", *ignored})
    assert all(name.endswith(("lm_head", "mlp.gate", "shared_expert_gate")) for name in ignored)
    assert torch.equal(after["model.embed_tokens.weight"], before["model.embed_tokens.weight"])


LOAD_ELSEWHERE = """
import sys, torch, transformers
ids = torch.load(sys.argv[1])
for folder in sys.argv[2:]:
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"], (folder, info)
    torch.save(model(ids).logits.detach(), folder + ".logits")
assert "rayquant" not in sys.modules
"""


@pytest.mark.slow
def test_4_transformers_in_a_fresh_process_gives_the_logits_that_we_meant(quantize, models, tmp_path):
    pytest.importorskip("compressed_tensors")
    cases = [
        ("llama", {"method": "awq", "asymmetric": True}),
        ("llama", {"method": "gptq", "bits": 3, "asymmetric": True, "group_size": 16}),
        ("llama", {"method": "rtn", "bits": 8, "group_size": -1}),
        ("mixtral", {"method": "refined"}),
        ("mixtral", {"method": "gptq", "bits": 2, "max_check_error": 9}),
        ("qwen2_moe", {"method": "awq"}),
        ("deepseek_v3", {"method": "tuned", "bits": 3}),
    ]
    ids = tiny.probe_ids()
    text = tiny.save_rows(tmp_path / "check.jsonl", ids.tolist())
    outs, claimed = [], []
    for index, (family, settings) in enumerate(cases):
        outs.append(quantize(models(family), f"out{index}", eval_text=text, **settings))
        claimed.append(quantize.summary.report.scores.kl)
    torch.save(ids, tmp_path / "ids.pt")
    subprocess.run([sys.executable, "-c", LOAD_ELSEWHERE, tmp_path / "ids.pt", *outs], check=True)
    for (family, _), out, kl in zip(cases, outs, claimed, strict=True):
        loaded = torch.load(f"{out}.logits")
        assert torch.equal(loaded, float_model(out)(ids).logits), out
        # The job's own figure, from the weights as its actors saw them.
        source, ours = (x[:, :-1].float().log_softmax(-1) for x in (load_strictly(models(family))(ids).logits, loaded))
        assert (source.exp() * (source - ours)).sum(-1).mean().item() == pytest.approx(kl, rel=0.15, abs=2e-5)
