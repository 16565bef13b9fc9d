import pytest

from rayquant import RayquantError
from rayquant.actors.pool import Placement, place
from rayquant.actors.scheduler import Scheduler
from rayquant.blueprint import Execution, Shard
from rayquant.pipeline.sizing import cut_lanes


def test_an_actor_keeps_to_its_layer_while_another_takes_the_next():
    scheduler = Scheduler([0, 1])
    scheduler.submit("observe 0", "layer 0", (0,))
    assert scheduler.assignments() == [("observe 0", 0)]
    scheduler.release(0)
    for task in ("solve 0a", "solve 0b"):
        scheduler.submit(task, "layer 0", (0,))
    scheduler.submit("observe 1", "layer 1", (1,))
    assert scheduler.assignments() == [("solve 0a", 0), ("observe 1", 1)]
    scheduler.release(1)
    assert scheduler.assignments() == [("solve 0b", 1)]


def test_lower_ranks_go_first():
    scheduler = Scheduler([0, 1])
    for tokens in (5, 90, 40):
        scheduler.submit(tokens, None, (0, -tokens))
    assert scheduler.assignments() == [(90, 0), (40, 1)]


@pytest.mark.parametrize("workers", [1, 2, 3, 5, 64])
@pytest.mark.parametrize("count", [0, 1, 7, 16, 100])
def test_lanes_are_aligned_bounded_and_enough(count, workers):
    execution = Execution(None, 1, 0, "bfloat16", (Shard((), 10),) * count, False, 1, resident_tokens=160)
    lanes = cut_lanes(execution, workers)
    assert [shard for lane in lanes for shard in lane] == list(range(count))
    size = len(lanes[0]) if len(lanes) > 1 else 16
    assert size in (1, 2, 4, 8, 16)
    assert all(lane.start % size == 0 and len(lane) <= size for lane in lanes)
    assert len(lanes) >= min(count, workers) // 2


def test_placement():
    assert place([{"CPU": 64, "GPU": 4}, {"CPU": 8}], None, 8) == Placement(4, gpus=1, cpus=0)
    assert place([{"CPU": 16}, {"CPU": 8}, {}], None, 8) == Placement(3, gpus=0, cpus=8)
    assert place([{"CPU": 2}], 2, 2) == Placement(2, gpus=0, cpus=1)
    with pytest.raises(RayquantError, match="3 workers need a GPU each, and the cluster has 2"):
        place([{"GPU": 2}], 3, 1)
    with pytest.raises(RayquantError, match="3 workers need a CPU each, and the cluster has 2"):
        place([{"CPU": 2}], 3, 1)
