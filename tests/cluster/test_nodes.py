"""Nodes that crash, freeze, differ, or join late."""

import asyncio
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import psutil
import pytest

from rayquant import RayquantError
from rayquant.actors.ray_session import environment
from rayquant.events import LayerDone, Stage, TaskDone

pytestmark = pytest.mark.slow


class Extra:
    """Nodes with one CPU each and a resource of their own, which keeps a job's actors on them."""

    def __init__(self, cluster):
        self.cluster, self.resource, self.nodes = cluster, uuid.uuid4().hex, {}
        self.thread = ThreadPoolExecutor(1)

    def add(self):
        # Ray sets a signal handler for each node, which only the main thread may do.
        with mock.patch("ray._private.utils.set_sigterm_handler"):
            node = self.cluster.add_node(num_cpus=1, resources={self.resource: 1}, object_store_memory=200 << 20)
        self.nodes[node.node_id] = node
        return node

    def add_later(self, seconds=0):
        """On a thread that stays, since a node's processes end with the thread that started them."""
        return self.thread.submit(lambda: (time.sleep(seconds), self.add()))

    def crash(self, node_id):
        self.cluster.crash(self.nodes.pop(node_id))


@pytest.fixture
def extra(nodes):
    yield (added := Extra(nodes))
    for node_id in list(added.nodes):
        added.crash(node_id)


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.05)


def tasks_by_node(job):
    found = {}
    for event in job.events:
        if isinstance(event, TaskDone):
            found.setdefault(event.node[-9:-1], set()).add(event.stage.name)
    return found


def test_a_node_is_lost_with_its_activations_and_another_joins(cold_job, faults, extra):
    async def add_a_node(pool, member):
        await asyncio.wrap_future(extra.add_later())
        await until(lambda: pool.count("dense") == 2)

    first = extra.add()
    faults.at("routing", 0, before=add_a_node)
    faults.at("solving experts", 1, before=lambda *_: extra.crash(first.node_id))
    cold_job.finishes_unchanged(dense_resource=extra.resource, save_every=0)
    (joined,) = extra.nodes
    assert {"restoring activations", "solving experts 0-1"} <= tasks_by_node(cold_job)[joined[:8]]
    assert "Going back to what is stored" in cold_job.notices
    assert [event.layer for event in cold_job.events if isinstance(event, LayerDone)] == [0, 1]


@pytest.mark.exhaustive
def test_a_job_waits_for_its_first_node_and_gives_up_after_its_last(cold_job, faults, extra):
    settings = {"dense_resource": extra.resource, "workers": 1}
    with pytest.raises(RayquantError, match="No node of the cluster has the resource"):
        cold_job.run(**settings)
    faults.at("routing", 1, before=lambda pool, member: extra.crash(member.node_id))
    extra.add_later(5)
    with pytest.raises(RayquantError, match="No actor has been available for 40 s"):
        cold_job.run(**settings, wait_for_nodes=40)
    cold_job.finishes_unchanged(workers=1)
    assert "Resuming with 1 of 2" in cold_job.notices


def test_a_node_that_is_cut_off_and_comes_back_changes_nothing(cold_job, faults, extra):
    frozen = []

    def signal_all(number):
        for process in frozen:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    async def thaw_once_it_is_given_up(member):
        await asyncio.wait([member.loss])
        await asyncio.sleep(3)
        signal_all(signal.SIGCONT)

    def freeze(pool, member):
        raylet = psutil.Process(extra.nodes[member.node_id].all_processes["raylet"][0].process.pid)
        frozen.extend([raylet, *raylet.children(recursive=True)])
        signal_all(signal.SIGSTOP)
        cold_job.thaw = asyncio.create_task(thaw_once_it_is_given_up(member))

    extra.add(), extra.add()
    faults.at("solving experts", 0, before=freeze)
    try:
        cold_job.finishes_unchanged(dense_resource=extra.resource, actor_timeout=6)
    finally:
        signal_all(signal.SIGCONT)
    assert "did not answer" in cold_job.notices


def test_a_node_with_another_version_is_named(cold_job, extra, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import rayquant.version\nrayquant.version.__version__ = '0.0.1'\n")
    extra.add()
    with environment({"PYTHONPATH": str(tmp_path)}):
        odd = extra.add()
    with pytest.raises(RayquantError, match=r"rayquant is [\d.]+, but [\d.]+ on node") as caught:
        cold_job.run(dense_resource=extra.resource)
    assert odd.node_id[:8] in str(caught.value)
    assert Stage("embedding") not in cold_job.events


def test_dense_and_expert_work_can_have_pools_of_their_own(job):
    job.finishes_unchanged(workers=3, expert_workers=2)
    done = [event for event in job.events if isinstance(event, TaskDone) and event.role != "storage"]
    experts, dense = ({e.actor for e in done if (e.stage.kind == "solving experts") == kind} for kind in (True, False))
    assert (len(experts), len(dense), experts & dense) == (2, 1, set())
