"""`plan`, `status`, the pilot, and the recipes in configs/."""

import json
import shutil

import pytest
import random_model
import tiny
from commands import Command
from outputs import digests, report_of
from paths import ROOT

import rayquant
from rayquant import RayquantError
from rayquant.events import LayerDone, Stage
from rayquant.settings import Settings, parse

CONFIGS = ROOT / "configs"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"format": "gptq", "bits": 3, "asymmetric": True}),
        ("gpt_oss", {"format": "awq", "engine": "rayquant"}),
        ("deepseek_v3", {"preset": "attention-8bit"}),
    ],
)
def test_plan_foretells_the_outputs_size(quantize, models, family, settings):
    quantize(models(family), method="rtn", **settings)
    forecast = rayquant.plan(models(family), method="rtn", group_size=32, **settings)
    assert forecast.output_bytes == quantize.summary.weight_bytes == sum(s.output_bytes for s in forecast.shares)
    assert sum(s.modules for s in forecast.shares if s.treatment != "float") == len(quantize.summary.report.records)


@pytest.mark.slow
def test_plan_reads_only_the_headers_of_a_671b_model_and_starts_no_ray(rows_file, tmp_path):
    random_model.write_model("deepseek-v3", tmp_path / "v3", None, None, fp8=True, hollow=True)
    recipe = ("--config", CONFIGS / "deepseek-v3.yaml", "--calibration", rows_file, "--no-pack")
    command = Command("plan", tmp_path / "v3", *recipe, "--json")
    assert command.finish() == 0, command.stderr
    forecast = json.loads(command.stdout)
    fates = {share["name"].rpartition("*.")[2]: share["treatment"] for share in forecast["shares"]}
    assert sum(share["weights"] for share in forecast["shares"]) == pytest.approx(671e9, rel=0.002)
    assert fates["down_proj"] == "refined, 4 bits, group size 128, symmetric"
    assert (fates["self_attn.o_proj"], fates["mlp.gate"], fates["lm_head"]) == ("FP8, as it is", "float", "float")
    assert forecast["bits_per_quantized_weight"] == pytest.approx(4.125, abs=0.001)
    assert 8 in forecast["tensor_parallel_sizes"]
    assert [engine for engine, reason in forecast["engines"].items() if not reason][:2] == ["vLLM", "SGLang"]
    shutil.rmtree(tmp_path / "v3")


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-moe", "kimi-k2", "glm-4-moe"])
def test_recipes_name_their_data_and_serve_on_eight_gpus(name):
    settings = parse(Settings, {}, CONFIGS / f"{name}.yaml")
    assert settings.tensor_parallel == 8
    assert settings.tokens_per_expert
    assert all(str(source).startswith("hf://datasets/") for source in settings.calibration)


def test_data_is_sized_by_tokens_for_each_expert(models, rows_file):
    forecast = rayquant.plan(models("mixtral"), calibration=rows_file, tokens_per_expert=320)
    assert forecast.tokens == 320 * 8 // 2


def test_tensor_parallel_sizes_are_told_up_front(quantize, tmp_path):
    source = tiny.save_model("mixtral", tmp_path / "source", intermediate_size=384, hidden_size=256)
    quantize(source, method="rtn", group_size=128)
    assert "It serves at tensor-parallel sizes 1; a group size of 64 would allow 2" in quantize.notices
    assert "group size 64" in rayquant.plan(source, method="rtn", tensor_parallel=2).headline


def test_what_falls_short_is_shown_by_plan_and_refused_by_quantize(quantize, models, rows_file, tmp_path, monkeypatch):
    assert not rayquant.plan(models("llama"), tmp_path / "out", calibration=rows_file).shortfalls
    monkeypatch.setattr("rayquant.storage.Folder.free_bytes", lambda folder: 1000)
    monkeypatch.setattr("rayquant.pipeline.planning.memory._CPU_BASE_BYTES", 1 << 50)
    memory, disk = rayquant.plan(models("llama"), tmp_path / "out", calibration=rows_file).shortfalls
    assert "lower --memory-budget or --workers" in memory
    assert f"{tmp_path / 'out'} needs" in disk
    with pytest.raises(RayquantError, match="An actor needs about"):
        quantize(models("llama"))
    assert not (tmp_path / "out").exists()


def test_a_pilot_estimates_and_its_layers_are_kept(quantize, models, tmp_path):
    wanted, seen = digests(quantize(models("llama"), "unbroken")), []

    def look(event):
        if isinstance(event, LayerDone):
            seen.append(rayquant.status(tmp_path / "out"))

    out = quantize(models("llama"), pilot=2, on_event=look)
    assert [(status.state, status.committed_layers, status.layers) for status in seen] == [
        ("running", n, 4) for n in (1, 2)
    ]
    stopped = rayquant.status(out)
    assert (stopped.state, stopped.check) == ("stopped", quantize.summary.report.checks[1])
    assert quantize.summary.estimated_seconds == pytest.approx(2 * stopped.seconds_left)
    (out / "rayquant-progress.json").unlink()
    assert (rayquant.status(out).committed_layers, rayquant.status(out).layers) == (2, 4)
    assert digests(quantize(models("llama"))) == wanted
    command = Command("status", out, "--json")
    assert command.finish() == 0
    found = json.loads(command.stdout)
    assert (found["state"], found["layers"]) == ("finished", 4)
    assert found["check"]["error"] == quantize.summary.report.checks[-1].error
    with pytest.raises(RayquantError, match="holds no rayquant job"):
        rayquant.status(models("llama"))


@pytest.mark.slow
def test_shards_are_written_behind_the_work(quantize, tmp_path):
    source, early = tiny.save_model("mixtral", tmp_path / "source", num_hidden_layers=8), []

    def look(event):
        if event == Stage("routing", 7):
            early.extend(tmp_path.glob("out/model-*.safetensors"))

    out = quantize(source, shard_size=1, on_event=look)
    assert 0 < len(early) < len(list(out.glob("*.safetensors")))


def test_a_wide_solve_is_split_into_tiles_that_are_as_good(quantize, models, monkeypatch):
    whole = report_of(quantize(models("llama"), "whole"))
    monkeypatch.setattr("rayquant.pipeline.planning.partition._MOST_TILE_WEIGHTS", 100 * 128)
    tiled = report_of(quantize(models("llama"), "tiled", workers=2))
    assert quantize.events.count(Stage("solving mlp", 0)) == 4 + 1
    assert [row["module"] for row in tiled] == [row["module"] for row in whole]
    assert [row["error"] for row in tiled] == pytest.approx([row["error"] for row in whole], rel=0.25)


def test_saves_and_spill_count_against_their_disks(models, tmp_path, monkeypatch):
    rows = tiny.save_rows(tmp_path / "rows.jsonl", [[3, n % 200, n // 200, 4] * 64 for n in range(400)])
    settings = {"calibration": rows, "samples": 400, "object_store": 0.08, "spill_dir": tmp_path / "spill"}
    monkeypatch.setattr("rayquant.actors.ray_session._is_connected", lambda: False)
    forecast = rayquant.plan(models("mixtral"), tmp_path / "out", **settings)
    assert not forecast.shortfalls
    assert forecast.spill_bytes > forecast.object_store_bytes - 0.08 * 2**30 > 0
    monkeypatch.setattr("rayquant.pipeline.planning.disk_space.SPILL_DISK_LIMIT", 1)
    needed = forecast.output_bytes + forecast.work_directory_bytes + forecast.spill_bytes
    monkeypatch.setattr("rayquant.storage.Folder.free_bytes", lambda folder: needed - 1)
    (shortfall,) = rayquant.plan(models("mixtral"), tmp_path / "out", **settings).shortfalls
    assert f"{tmp_path / 'spill'} needs" in shortfall
    assert "another --work-dir" in shortfall
