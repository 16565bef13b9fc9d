"""`--trace`, and the time by stage."""

import json
from itertools import pairwise

import pytest

from rayquant import LayerDone, RayquantError, Stage, TaskDone
from rayquant.pipeline.monitoring.stage_clock import StageClock


def tracks_of(file):
    """By the names of process and thread, the slices in order."""
    events = json.loads(file.read_text())["traceEvents"]
    names = {(event["pid"], event.get("tid")): event["args"]["name"] for event in events if event["ph"] == "M"}
    tracks = {}
    for event in sorted((event for event in events if event["ph"] == "X"), key=lambda event: event["ts"]):
        tracks.setdefault((names[event["pid"], None], names[event["pid"], event["tid"]]), []).append(event)
    return tracks


def test_a_failed_and_a_resumed_run_are_traced_and_timed(quantize, models, tmp_path):
    def fail_after_a_layer(event):
        if isinstance(event, LayerDone):
            raise OSError("the plug was pulled")

    settings = {"method": "gptq", "samples": 4, "trace": tmp_path / "trace.json"}
    with pytest.raises(RayquantError, match="plug"):
        quantize(models("mixtral"), on_event=fail_after_a_layer, **settings)
    assert any(one["args"]["layer"] == 0 for slices in tracks_of(settings["trace"]).values() for one in slices)
    manifest = json.loads((tmp_path / "out" / ".rayquant-work" / "layer-0000" / "manifest.json").read_text())

    quantize(models("mixtral"), **settings)
    tasks, tracks = [event for event in quantize.events if isinstance(event, TaskDone)], tracks_of(settings["trace"])
    assert tracks.keys() == {(tasks[0].node, f"actor {tasks[0].actor}{kind}") for kind in ("", " storage")}
    assert sum(map(len, tracks.values())) == len(tasks)
    assert all(one["ts"] + one["dur"] <= later["ts"] for slices in tracks.values() for one, later in pairwise(slices))
    earlier, now = sum(manifest["stage_seconds"].values()), sum(task.seconds for task in tasks)
    assert earlier > 0
    assert sum(quantize.summary.report.stage_seconds.values()) == pytest.approx(earlier + now)


@pytest.mark.parametrize(
    ("name", "message"), [(".", "not a file"), ("nowhere/a.json", "no folder"), ("out/a.json", "cannot go into")]
)
def test_a_bad_path_is_refused_at_the_start(quantize, models, tmp_path, name, message):
    with pytest.raises(RayquantError, match=message):
        quantize(models("mixtral"), trace=tmp_path / name)
    assert (quantize.events, list(tmp_path.iterdir())) == ([], [])


def test_stages_are_added_up_by_kind():
    clock = StageClock()
    stages = [Stage(f"solving experts {ids}", 0, kind="solving experts") for ids in ("0-3", "4-7")]
    stages += [Stage(f"solving {module}", 0, kind="solving") for module in ("mlp", "self_attn")]
    for stage in (*stages, Stage("adding up", 0)):
        clock(TaskDone(stage, "dense", 0, "node", 0, 1.5, 0, 0, 0))
    assert (clock.take(), clock.take()) == ({"solving experts": 3, "solving": 3, "adding up": 1.5}, {})
