"""What a job solves its experts from, against the formulas on two whole models that transformers runs."""

from types import SimpleNamespace

import in_process
import pytest
import tiny
import torch
from outputs import float_model
from torch.nn.functional import silu

from rayquant.kernels.solver.factor import damping_diagonal
from rayquant.methods import refined
from rayquant.methods.quantize_matrix import MatrixSolver
from rayquant.methods.statistics import Statistics

LAYER = 1
# Few enough for one shard, and for every token to be in the prior.
IDS = torch.randint(3, 100, (6, 48), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def observed(folder):
    """The layer's experts, what they are called with, and the layer's output without them."""
    model = float_model(folder)
    layer = model.model.layers[LAYER]
    seen = SimpleNamespace(experts=layer.mlp.experts, norm=layer.post_attention_layernorm.weight.detach())

    def at_experts(module, arguments, output):
        seen.inputs, seen.chosen, seen.gates = arguments
        seen.routed_sum = output

    def at_output(module, arguments, output):
        seen.without_experts = output.flatten(0, 1) - seen.routed_sum

    layer.mlp.experts.register_forward_hook(at_experts)
    layer.register_forward_hook(at_output)
    model(IDS)
    return seen


def activations(model, expert, inputs):
    gate, up = (inputs @ model.experts.gate_up_proj[expert].detach().T).chunk(2, -1)
    return silu(gate) * up


def gates_of(model, expert):
    """[tokens, 1], and zero for those that go elsewhere."""
    return (model.gates * (model.chosen == expert)).sum(-1, keepdim=True)


def assert_close(found, wanted):
    assert (found - wanted).norm() < 2e-3 * wanted.norm()


@pytest.fixture
def solved_with(models, tmp_path, monkeypatch):
    """Gives both models, and for each expert the weight and the statistics of its gate and up, and of its down."""

    def run(method):
        given = {}
        quantize = MatrixSolver.quantize

        def recorded(solver, matrices, weight, statistics, *others, **options):
            for index, matrix in enumerate(matrices):
                if matrix.expert is not None and f".{LAYER}.mlp" in next(iter(matrix.rows)):
                    own = {name: value[index].clone() for name, value in vars(statistics).items() if value is not None}
                    given.setdefault(matrix.expert, []).append(SimpleNamespace(weight=weight[index].clone(), **own))
            return quantize(solver, matrices, weight, statistics, *others, **options)

        monkeypatch.setattr(MatrixSolver, "quantize", recorded)
        source = models("qwen2_moe", torch.float32)
        rows = tiny.save_rows(tmp_path / "rows.jsonl", IDS.tolist())
        in_process.quantize(
            source, tmp_path / "out", calibration=rows, group_size=32, method=method, min_expert_tokens=1
        )
        source_model = observed(source)
        assert len(given) == len(source_model.experts.down_proj)
        return source_model, observed(tmp_path / "out"), given

    return run


def down_scales_of(source, expert, down):
    return (down.weight / source.experts.down_proj[expert].detach()).median(0).values


def test_gptq_takes_the_quantized_models_tokens_by_their_routing_weights(solved_with):
    _, quantized, given = solved_with("gptq")
    for expert, (gate_up, down) in given.items():
        gates = gates_of(quantized, expert)
        inputs = gates * quantized.inputs
        hidden = gates * activations(quantized, expert, quantized.inputs)
        assert gate_up.tokens == down.tokens == gates.count_nonzero()
        assert_close(gate_up.hessian, inputs.T @ inputs)
        assert_close(down.hessian, hidden.T @ hidden)


def test_awq_takes_the_sources_tokens_behind_the_folded_scales(solved_with):
    source, quantized, given = solved_with("awq")
    for expert, (gate_up, down) in given.items():
        gates = gates_of(source, expert)
        inputs = gates * source.inputs * quantized.norm / source.norm
        hidden = gates * activations(source, expert, source.inputs) / down_scales_of(source, expert, down)
        assert_close(gate_up.hessian, inputs.T @ inputs)
        assert_close(down.hessian, hidden.T @ hidden)


def test_refined_adds_a_prior_the_drift_and_a_share_of_the_residual_error(solved_with):
    source, quantized, given = solved_with("refined")
    inputs = quantized.inputs
    drift = source.inputs * quantized.norm / source.norm - inputs
    prior_weight = quantized.gates.square().mean()
    residual_error = source.without_experts - quantized.without_experts
    for expert, (gate_up, down) in given.items():
        gates = gates_of(quantized, expert)
        token_weights = gates.square() + prior_weight
        assert_close(gate_up.hessian, (token_weights * inputs).T @ inputs)
        assert_close(gate_up.input_drift, (token_weights * drift).T @ inputs)

        hidden = gates * activations(quantized, expert, inputs)
        source_hidden = activations(source, expert, source.inputs) / down_scales_of(source, expert, down)
        share = gates.square() / quantized.gates.square().sum(-1, keepdim=True)
        assert_close(down.hessian, hidden.T @ hidden + prior_weight * source_hidden.T @ source_hidden)
        assert_close(down.input_drift, (gates * source_hidden - hidden).T @ hidden)
        assert_close(down.output_drift, (share * residual_error).T @ hidden)


def test_the_refit_is_a_ridge_regression_toward_the_weights():
    random = torch.Generator().manual_seed(0)
    inputs, noise, error = (torch.randn(500, 24, generator=random) for _ in range(3))
    weight = torch.randn(24, 24, generator=random)
    source_inputs = inputs + 0.1 * noise
    statistics = Statistics.of(inputs, source_inputs, error)
    ridge = damping_diagonal(statistics.hessian_diag, 2 * refined.shrinkage(statistics))[0].sqrt().diag()
    wanted = source_inputs @ weight.T + error
    solution = torch.linalg.lstsq(torch.cat([inputs, ridge]), torch.cat([wanted, ridge @ weight.T])).solution
    assert_close(refined.refit(weight[None], statistics)[0] - weight, solution.T - weight)
