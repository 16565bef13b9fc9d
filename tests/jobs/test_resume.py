import json
import os
import shutil

import pytest
import tiny
from outputs import digests

from rayquant import RayquantError
from rayquant.events import LayerDone, Stage
from rayquant.pipeline.state.file_names import JOB_FILE, PROGRESS_FILE, RECORD_FILE


def crash_at(wanted):
    def listener(event):
        if wanted(event):
            raise OSError("the plug was pulled")

    return listener


def layers_done(quantize):
    return [event.layer for event in quantize.events if isinstance(event, LayerDone)]


def test_an_unfinished_output_does_not_look_like_a_model(quantize, models):
    out = quantize(models("llama"), stop_after_layer=1)
    assert not quantize.summary.finished
    assert {file.name for file in out.iterdir()} == {".rayquant-work", JOB_FILE, PROGRESS_FILE, RECORD_FILE}
    quantize(models("llama"), stop_after_layer=1)
    assert quantize.summary.finished
    assert layers_done(quantize) == [2, 3]
    assert not (out / ".rayquant-work").exists()
    before, summary = digests(out, "*"), quantize.summary
    quantize(models("llama"))
    assert (digests(out, "*"), quantize.summary.report) == (before, summary.report)
    assert "already holds" in quantize.notices


@pytest.mark.slow
@pytest.mark.parametrize("method", ["awq", "gptq", "refined"])
@pytest.mark.parametrize("save_every", [0, 600])
def test_a_crash_resumes_from_saved_or_replayed_activations(quantize, models, method, save_every, tmp_path):
    source, settings = models("llama"), {"method": method, "save_every": save_every, "work_dir": tmp_path / "work"}
    wanted, report = digests(quantize(source, "unbroken", method=method)), quantize.summary.report
    with pytest.raises(RayquantError, match="plug"):
        quantize(source, on_event=crash_at(lambda event: isinstance(event, LayerDone) and event.layer == 2), **settings)
    assert len(list((tmp_path / "work").glob("activations-*"))) == (0 if save_every else 2)
    assert digests(quantize(source, workers=2, **settings)) == wanted
    assert layers_done(quantize) == [3]
    assert quantize.summary.report.checks == report.checks
    assert not (tmp_path / "work").exists()


def test_files_that_appear_in_the_work_directory_are_left_there(quantize, models, tmp_path):
    quantize(models("mixtral"), work_dir=tmp_path / "work", stop_after_layer=0)
    (tmp_path / "work" / "notes.txt").write_text("mine")
    quantize(models("mixtral"), work_dir=tmp_path / "work")
    assert [file.name for file in (tmp_path / "work").iterdir()] == ["notes.txt"]


def test_a_crash_in_assembly_quantizes_nothing_again(quantize, models):
    wanted = digests(quantize(models("mixtral"), "unbroken"), "[!r]*.json")
    with pytest.raises(RayquantError, match="plug"):
        quantize(models("mixtral"), on_event=crash_at(lambda event: event == Stage("assembling")))
    assert digests(quantize(models("mixtral")), "[!r]*.json") == wanted
    assert layers_done(quantize) == []
    assert len(quantize.summary.report.checks) == 2


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
@pytest.mark.parametrize("folder", ["layer-0001", "activations-0003"])
def test_damaged_work_is_found_and_redone(quantize, models, damage, folder):
    wanted = digests(quantize(models("llama"), "unbroken", method="gptq"))
    out = quantize(models("llama"), method="gptq", stop_after_layer=2)
    file = next((out / ".rayquant-work" / folder).glob("*.safetensors"))
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if damage == "flip" else content[:50])
    if damage == "delete":
        file.unlink()
    assert digests(quantize(models("llama"), method="gptq")) == wanted
    assert layers_done(quantize) == ([1, 2, 3] if folder.startswith("layer") else [3])


def test_changes_are_refused_by_name(quantize, models, tmp_path):
    source = shutil.copytree(models("llama"), tmp_path / "source")
    out = quantize(source, stop_after_layer=0)
    saved = digests(out, "*")
    other_rows = tiny.save_rows(tmp_path / "other.jsonl", tiny.random_rows(seed=1))
    for settings, message in [
        ({"bits": 8}, "bits was 4 and is now 8"),
        ({"method": "awq", "asymmetric": True}, "method was refined and is now awq, and asymmetric was False"),
        ({"calibration": other_rows}, "the calibration data changed"),
    ]:
        with pytest.raises(RayquantError, match=message):
            quantize(source, **settings)
    tiny.edit_tensors(source, lambda tensors: tensors["model.norm.weight"].mul_(2))
    os.utime(source / "model.safetensors", ns=(1, 1))
    with pytest.raises(RayquantError, match=r"the source weights changed \(model.safetensors\)"):
        quantize(source)
    assert digests(out, "*") == saved


def test_a_smaller_budget_resumes_and_says_that_bytes_may_differ(quantize, models):
    quantize(models("llama"), stop_after_layer=0)
    quantize(models("llama"), memory_budget=0.01)
    assert layers_done(quantize) == [1, 2, 3]
    assert "bytes may differ" in quantize.notices


def test_a_newer_format_is_refused(quantize, models):
    out = quantize(models("llama"), stop_after_layer=0)
    (out / "rayquant.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(RayquantError, match="format version 99"):
        quantize(models("llama"))
