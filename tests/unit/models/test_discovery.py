import pytest
import tiny
import torch
import transformers
from outputs import distance

from rayquant import RayquantError
from rayquant.models.discovery.discover import discover
from rayquant.models.discovery.shrinking import shrunken_configs
from rayquant.models.discovery.tiny_model import TinyModel
from rayquant.models.folds import fold_input_group, realisable
from rayquant.models.forward.cpu_attention import attention
from rayquant.models.forward.partial import Layer, ShardRun
from rayquant.models.hf.meta_model import MetaModel, install
from rayquant.models.structure import Fold, InputGroup, Linear, Residual


def meta_model_of(family, **overrides):
    return MetaModel(tiny.config_of(family, **overrides), torch.float32, torch.device("cpu"))


def input_groups_of(family, layer=-1):
    """By their first linear, or as "experts"."""
    input_groups = discover(meta_model_of(family))[layer].input_groups
    return {
        input_group.linears[0].name.rpartition(".")[2] if not input_group.feeds_experts else "experts": input_group
        for input_group in input_groups
    }


def test_llama_has_four_input_groups_that_all_fold():
    input_groups = input_groups_of("llama")
    assert {name: len(input_group.linears) for name, input_group in input_groups.items()} == {
        "q_proj": 3,
        "o_proj": 1,
        "gate_proj": 2,
        "down_proj": 1,
    }
    assert [input_group.fold for input_group in input_groups.values()] == [
        Fold("input_layernorm", "norm"),
        Fold("self_attn.v_proj", "rows", kv_heads=2, repeat=2),
        Fold("post_attention_layernorm", "norm"),
        Fold("mlp.up_proj", "rows"),
    ]
    assert input_groups["down_proj"].residual == Residual("post_attention_layernorm", 1)


def test_folds_are_found_by_behaviour():
    assert input_groups_of("gemma3_text")["gate_proj"].fold == Fold("pre_feedforward_layernorm", "norm", offset=1)
    assert input_groups_of("gemma3_text")["down_proj"].residual is None
    assert input_groups_of("olmo2")["q_proj"].fold is None
    assert input_groups_of("phi3")["down_proj"].fold == Fold("mlp.gate_up_proj", "rows")
    assert input_groups_of("deepseek_v3")["o_proj"].fold == Fold("self_attn.kv_b_proj", "rows", blocks=4)
    assert input_groups_of("granitemoe")["o_proj"].residual == Residual("input_layernorm", 0.5)


def test_folds_through_a_squared_relu_and_a_norm_that_heads_share():
    assert input_groups_of("nemotron")["down_proj"].fold == Fold("mlp.up_proj", "rows", power=0.5)
    assert input_groups_of("qwen3_next", layer=0)["out_proj"].fold == Fold("linear_attn.norm", "norm", repeat=4)


def test_a_norm_whose_output_is_the_residual_does_not_fold():
    assert input_groups_of("minimax")["experts"].fold is None


def test_a_clamp_on_only_some_layers_is_noticed():
    limits = {"expert_swiglu_limit_list": [0, 0, 0, 7], "share_expert_swiglu_limit_list": [0] * 4}
    layers = discover(meta_model_of("bailing_hybrid", **limits))
    assert [layer.experts.folds for layer in layers[1:]] == [True, True, False]


def test_only_some_families_need_the_embedding_in_later_layers():
    assert all(layer.reads_embedding for layer in discover(meta_model_of("gemma4_text")))
    assert not any(layer.reads_embedding for layer in discover(meta_model_of("gemma3_text")))


def test_rotary_sections_shrink_with_the_heads():
    rotary = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    config = transformers.AutoConfig.for_model("qwen2_5_vl", text_config={"rope_parameters": rotary})
    with torch.no_grad():
        assert TinyModel(next(shrunken_configs(config))).meta_model.text_config.hidden_size == 512


def test_routers_and_shared_experts_share_the_experts_input_group():
    input_group = input_groups_of("qwen2_moe")["experts"]
    assert sorted(input_group.routers) == ["mlp.gate.weight", "mlp.shared_expert_gate.weight"]
    assert [linear.name for linear in input_group.linears] == [
        "mlp.shared_expert.gate_proj",
        "mlp.shared_expert.up_proj",
    ]


def test_clamped_experts_do_not_fold():
    assert discover(meta_model_of("mixtral"))[0].experts.folds
    assert not discover(meta_model_of("gpt_oss"))[0].experts.folds


def test_a_full_size_config_is_probed_without_its_weights():
    meta_model = MetaModel(transformers.AutoConfig.for_model("deepseek_v3"), torch.bfloat16, torch.device("cpu"))
    layers = discover(meta_model)
    assert [bool(layer.experts) for layer in layers] == [False] * 3 + [True] * 58
    assert Linear("self_attn.o_proj", 7168, 16384) in layers[-1].linears
    assert all(input_group.fold for input_group in layers[-1].input_groups)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("jetmoe", "holds experts"),
        ("bart", "has an encoder"),
        ("hrm_text", "each layer exactly once"),
        ("xlm", "another result when it runs alone"),
    ],
)
def test_families_that_would_be_skipped_in_silence_are_refused(family, reason):
    with pytest.raises(RayquantError, match=reason):
        discover(meta_model_of(family))


def test_passes_stop_at_their_input_and_attention_runs_once(monkeypatch):
    model, ids, meta_model = tiny.make_model("llama"), tiny.probe_ids(), meta_model_of("llama")
    structure, layer = discover(meta_model)[0], meta_model.blank_layer(0)
    install(layer, model.model.layers[0].state_dict())
    calls = []
    for name in ("linear", "scaled_dot_product_attention"):
        original = getattr(torch.nn.functional, name)
        monkeypatch.setattr(
            torch.nn.functional, name, lambda *a, f=original, n=name, **k: calls.append(n) or f(*a, **k)
        )
    run = ShardRun(Layer(layer, structure), [meta_model.call(0, ids, model.model.embed_tokens(ids))])
    linears_so_far = []
    for input_group in structure.input_groups:
        run.input_of(input_group.input_module)
        linears_so_far.append(calls.count("linear"))
    run.outputs()
    assert linears_so_far == [0, 3, 4, 6]
    assert (calls.count("linear"), calls.count("scaled_dot_product_attention")) == (7, 1)


def test_a_one_plus_w_norm_stays_exact_in_bfloat16():
    fold, weight = Fold("norm", "norm", offset=1), torch.tensor([0.3, -0.2, 0.0, -1.0]).bfloat16()
    scales = realisable(fold, torch.tensor([16.0, 90.0, 0.1, 3.0]), weight, torch.bfloat16)
    stored = fold_input_group("norm.weight", weight.float(), InputGroup("tap", 4, (), fold=fold), scales).bfloat16()
    assert torch.allclose((1 + stored.float()) * scales, 1 + weight.float())


@pytest.mark.parametrize(("heads", "shared", "length"), [(6, 2, 300), (4, 4, 2), (40, 20, 700)])
def test_chunked_attention_equals_the_fused_kernel(heads, shared, length):
    torch.manual_seed(0)
    shapes = (heads, 16), (shared, 16), (shared, 8)
    tensors = [torch.randn(2, length, *shape).bfloat16().transpose(1, 2).requires_grad_() for shape in shapes]
    wanted = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True, scale=0.4, enable_gqa=True)
    found = attention(torch.nn.Module().eval(), *tensors, None, scaling=0.4)[0].transpose(1, 2)
    assert distance(found.detach(), wanted.detach()) < 0.01
    gradients = (torch.autograd.grad(one.square().sum(), tensors) for one in (found, wanted))
    assert all(distance(*pair) < 0.03 for pair in zip(*gradients, strict=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_of_one_new_token_equals_the_fused_kernel(dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(3, heads, length, 16).to(dtype) for heads, length in ((6, 1), (2, 40), (2, 40))]
    wanted = torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=True)
    assert distance(attention(torch.nn.Module().eval(), *tensors, None)[0].transpose(1, 2), wanted) < 0.02
