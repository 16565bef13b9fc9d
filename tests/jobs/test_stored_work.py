"""stored_job/ and stored_job_2/ each hold a random model of width 32, its rows, and a job that stopped after layer 0.

They stand for the work that users have on disk, in format versions 1 and 2, so they are never made anew.
"""

import json
import os
import shutil
from dataclasses import asdict

import in_process
import pytest
from outputs import digests
from paths import SUPPORT

from rayquant import RayquantError, Stage, status
from rayquant.actors.private_cluster import private_cluster
from rayquant.pipeline.state.format_version import FORMAT_VERSION
from rayquant.settings import Settings

MODIFIED_NS = 10**18


@pytest.fixture(params=["stored_job", "stored_job_2"])
def stored(tmp_path, request):
    root = shutil.copytree(SUPPORT / request.param, tmp_path / "job")
    # The source's identity includes this time, which git does not keep.
    os.utime(root / "model" / "model.safetensors", ns=(MODIFIED_NS, MODIFIED_NS))
    return root


def resume(root, **settings):
    data = {"calibration": root / "rows.jsonl", "samples": 3}
    return in_process.quantize(root / "model", root / "out", work_dir=root / "work", **data | settings)


def edit_json(file, change):
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))


def test_older_work_resumes_from_its_layer_and_its_activations(stored, stages):
    unbroken = in_process.quantize(stored / "model", stored / "unbroken", calibration=stored / "rows.jsonl", samples=3)
    here = unbroken.planner.plan(private_cluster(Settings(**in_process.ALONE))).execution
    plan_file = stored / "work" / "plan.json"
    # One job has bfloat16 activations and the other float32, so one suits any processor. The other is replayed.
    suits_processor = json.loads(plan_file.read_text())["execution"]["compute_dtype"] == here.compute_dtype
    if suits_processor:
        edit_json(plan_file, lambda plan: plan.update(execution=asdict(here)))
    stages.clear()
    assert status(stored / "out").committed_layers == 1
    summary = resume(stored).summary
    assert (Stage("restoring activations") in stages) == suits_processor
    assert {stage.layer for stage in stages if stage.kind == "solving"} == {1}
    assert [record.module for record in summary.report.records] == [r.module for r in unbroken.summary.report.records]
    assert summary.finished
    assert summary.report.checks[-1].error < 3 * unbroken.summary.report.checks[-1].error


@pytest.mark.parametrize("folder", ["layer-0000", "activations-0001"])
def test_a_newer_manifest_is_refused_and_left_alone(stored, folder):
    newer = {"format_version": FORMAT_VERSION + 1, "parts": "of another shape"}
    (stored / "work" / folder / "manifest.json").write_text(json.dumps(newer))
    before = digests(stored, "*")
    with pytest.raises(
        RayquantError, match=rf"{folder}/manifest.json has format version {FORMAT_VERSION + 1}.*upgrade"
    ):
        resume(stored)
    assert digests(stored, "*") == before


def test_new_manifests_carry_the_version_and_give_the_status(stored):
    out = stored / "new"
    in_process.quantize(stored / "model", out, calibration=stored / "rows.jsonl", stop_after_layer=0)
    versions = [json.loads(file.read_text())["format_version"] for file in out.rglob("manifest.json")]
    assert versions == [FORMAT_VERSION] * 2
    (out / "rayquant-progress.json").unlink()
    assert (status(out).committed_layers, status(out).layers) == (1, 2)
