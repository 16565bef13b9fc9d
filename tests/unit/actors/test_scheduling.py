import pytest

from rayquant.actors.scheduler import Scheduler, Slot
from rayquant.job_plan import Execution, Shard
from rayquant.pipeline.planning.partition import group_shards
from rayquant.tasks.task import Near

FIRST, SECOND = Slot(0, "dense"), Slot(1, "dense")


def scheduler_of(*slots):
    scheduler = Scheduler()
    for slot in slots:
        scheduler.add(slot)
    return scheduler


def test_an_actor_keeps_to_its_layer_while_another_takes_the_next():
    scheduler = scheduler_of(FIRST, SECOND)
    scheduler.submit("observe 0", "dense", "layer 0", (0,))
    assert scheduler.assignments() == [("observe 0", FIRST)]
    scheduler.release(FIRST)
    for task in ("solve 0a", "solve 0b"):
        scheduler.submit(task, "dense", "layer 0", (0,))
    scheduler.submit("observe 1", "dense", "layer 1", (1,))
    assert scheduler.assignments() == [("solve 0a", FIRST), ("observe 1", SECOND)]
    scheduler.release(SECOND)
    assert scheduler.assignments() == [("solve 0b", SECOND)]


def test_the_heaviest_groups_go_first_and_the_next_is_promised_to_an_actor():
    scheduler = scheduler_of(FIRST, SECOND)
    for tokens in (5, 90, 40, 30, 20):
        scheduler.submit(tokens, "experts", None, (0, -tokens))
    assert scheduler.assignments() == [(90, FIRST), (40, SECOND)]
    assert [scheduler.reserve(slot) for slot in (SECOND, FIRST, FIRST)] == [30, 20, None]
    scheduler.release(FIRST)
    assert scheduler.assignments() == [(20, FIRST)]


def test_pools_keep_to_their_own_work_until_one_is_gone():
    experts, storage = Slot(1, "experts"), Slot(0, "storage")
    scheduler = scheduler_of(FIRST, experts, storage)
    for task in ("a", "b"):
        scheduler.submit(task, "experts", None, ())
        scheduler.submit(f"save {task}", "storage", Near(0), ())
    assert dict(scheduler.assignments()) == {"a": experts, "save a": storage}
    scheduler.remove(1)
    scheduler.release(experts)
    assert scheduler.assignments() == [("b", FIRST)]


@pytest.mark.parametrize("workers", [1, 2, 3, 5, 64])
@pytest.mark.parametrize("count", [0, 1, 7, 16, 100])
def test_groups_are_aligned_bounded_and_enough(count, workers):
    execution = Execution(None, 1, 0, "bfloat16", (Shard((), 10),) * count, False, 1, 10, lane_tokens=160)
    groups = group_shards(execution, workers)
    assert [shard for shard_group in groups for shard in shard_group] == list(range(count))
    size = len(groups[0]) if len(groups) > 1 else 16
    assert size in (1, 2, 4, 8, 16)
    assert all(shard_group.start % size == 0 and len(shard_group) <= size for shard_group in groups)
    assert len(groups) >= min(count, workers) // 2
