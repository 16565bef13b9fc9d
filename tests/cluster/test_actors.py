"""What only real actors show: what they run, how they fail, and the memory that they take."""

import pytest
import tiny
from outputs import config_of, report_of

import rayquant
from rayquant import RayquantError
from rayquant.actors.failures import ActorLost, classified

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("error", "is_lost", "words"),
    [
        (RuntimeError("CUDA error: uncorrectable ECC error encountered\nMore"), True, "ECC error encountered)"),
        (RuntimeError("CUDA error: out of memory"), False, "lower --memory-budget"),
        (RuntimeError("System error: CUDA out of memory. Tried to allocate"), False, "lower --memory-budget"),
        (RayquantError("The tensor CUDA error: x is missing."), False, "is missing"),
    ],
)
def test_a_gpus_failure_costs_its_actor_and_lack_of_memory_names_the_remedy(nodes, error, is_lost, words):
    failure = classified(error, None)
    assert isinstance(failure, ActorLost) == is_lost
    assert words in str(failure)


def test_awq_gives_different_layers_to_different_actors(quantize, models):
    report = report_of(quantize(models("llama"), method="awq", workers=2))
    assert {row["actor"] for row in report} == {0, 1}


def test_an_actors_memory_is_near_what_plan_says_for_a_long_row(nodes, tmp_path):
    """gpt-oss has no fused attention, so its scores grow with the square of a row's length."""
    source = tiny.save_model("gpt_oss", tmp_path / "source", max_position_embeddings=8192)
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [[3 + n % 200 for n in range(5120)]])
    settings = {"calibration": rows, "group_size": 32, "threads": 1, "workers": 1, "device": "cpu", "method": "gptq"}
    summary = rayquant.quantize(source, tmp_path / "out", stop_after_layer=0, **settings)
    measured = max(record.peak_memory_bytes for record in summary.report.records)
    assert 0.65 < measured / rayquant.plan(source, **settings).actor_memory_bytes < 1.3


def test_actors_run_trusted_code(quantize, remote_source):
    out = quantize(remote_source, trust_remote_code=True, method="awq", workers=2, samples=8)
    assert config_of(out)["model_type"] == "home"
    assert quantize.summary.report.scores.kl < 0.1
