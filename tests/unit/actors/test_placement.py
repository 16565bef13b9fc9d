"""How many actors a cluster gets, and on which devices."""

import pytest

from rayquant import RayquantError
from rayquant.actors.placement import Placement, place
from rayquant.settings import ClusterSettings


@pytest.mark.parametrize(
    ("nodes", "settings", "threads", "wanted"),
    [
        ([{"CPU": 64, "GPU": 4}, {"CPU": 8}], {}, 8, Placement(4, None)),
        ([{"CPU": 64, "NPU": 8}], {}, 8, Placement(8, "npu")),
        ([{"CPU": 64, "GPU": 2}], {"device": "xpu"}, 8, Placement(2, "xpu")),
        ([{"CPU": 64, "GPU": 4}], {"device": "cpu"}, 8, Placement(8, "cpu", cpus=8)),
        ([{"CPU": 16}, {"CPU": 8}, {}], {}, 8, Placement(3, "cpu", cpus=8)),
        ([{"CPU": 2}], {"workers": 2}, 2, Placement(2, "cpu", cpus=1)),
        ([{"CPU": 2}], {"expert_workers": 1}, 2, Placement(2, "cpu", cpus=1)),
        ([{"CPU": 2}], {"workers": 16, "device": "cuda", "wait_for_nodes": 600}, 2, Placement(16, "cuda")),
    ],
)
def test_placement(nodes, settings, threads, wanted):
    assert place(nodes, ClusterSettings(**settings), threads) == wanted


@pytest.mark.parametrize("kind", ["GPU", "CPU"])
def test_too_few_resources_are_counted_out(kind):
    with pytest.raises(RayquantError, match=f"3 workers need (a|one) {kind} each, and the cluster has 2"):
        place([{kind: 2}], ClusterSettings(workers=3), 1)
