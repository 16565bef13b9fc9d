"""A Ray cluster on loopback, which the tests of this folder share."""

from unittest import mock

import pytest
from faults import Faults
from local_cluster import local_cluster
from outputs import digests

import rayquant
from rayquant.actors import pool
from rayquant.actors.placement import Launcher, Placement
from rayquant.events import Notice


@pytest.fixture(scope="session")
def nodes():
    """One loopback cluster for all tests, which `rayquant.quantize` finds connected. Tests may add nodes to it."""
    with local_cluster(num_cpus=6, num_gpus=None) as started:
        import ray

        ray.init(address=started.address, _node_ip_address="127.0.0.1", log_to_driver=False, logging_level="ERROR")
        try:
            yield started
        finally:
            ray.shutdown()


@pytest.fixture(scope="session")
def cluster(nodes):
    """The address that commands join."""
    return nodes.address


@pytest.fixture(scope="session")
def spare_actors(nodes):
    return {}


def warm_launcher(spare_actors):
    import ray

    class WarmLauncher(Launcher):
        def __init__(self, settings, threads):
            unplaced = settings.model_copy(update={"workers": None, "expert_workers": None, "device": "cpu"})
            super().__init__(unplaced, threads=1)
            # Actors that reserve no CPUs, and so leave those to commands.
            self.settings = settings
            self.placement = Placement(settings.workers or 1, "cpu")
            self.kinds = {}

        def wanted(self):
            experts = self.settings.expert_workers or 0
            return {"experts": experts, "dense": self.placement.workers - experts}

        def start(self, role):
            spare = spare_actors.setdefault(self._resources[role], [])
            actor = spare.pop() if spare else super().start(role)
            self.kinds[actor] = spare
            return actor

        def stop(self, actor):
            try:
                ray.get(actor.describe.remote(), timeout=1)
                self.kinds[actor].append(actor)
            except ray.exceptions.RayError:
                super().stop(actor)

    return WarmLauncher


@pytest.fixture
def warm_pool(spare_actors, monkeypatch):
    """Jobs in this process reuse real actors that have already imported torch, which saves seconds on each."""
    monkeypatch.setattr(pool, "Launcher", warm_launcher(spare_actors))


class Job:
    """One small MoE job, with shards enough for several groups, and the bytes that it gives undisturbed."""

    def __init__(self, source, out, rows, wanted):
        self.source, self.out, self.rows, self.wanted = source, out, rows, wanted

    def run(self, **settings):
        self.events = []
        defaults = {"calibration": self.rows, "group_size": 32, "threads": 1, "on_event": self.events.append}
        self.summary = rayquant.quantize(self.source, self.out, **defaults | settings)
        return self.out

    def finishes_unchanged(self, **settings):
        assert digests(self.run(**settings)) == self.wanted

    @property
    def notices(self):
        return " ".join(event.message for event in self.events if isinstance(event, Notice))


@pytest.fixture(scope="session")
def undisturbed(spare_actors, models, rows_file, tmp_path_factory):
    with mock.patch.object(pool, "Launcher", warm_launcher(spare_actors)):
        return digests(Job(models("mixtral"), tmp_path_factory.mktemp("undisturbed"), rows_file, None).run())


@pytest.fixture
def cold_job(undisturbed, models, rows_file, tmp_path):
    """Its actors are started and placed as a user's are."""
    return Job(models("mixtral"), tmp_path / "out", rows_file, undisturbed)


@pytest.fixture
def job(cold_job, warm_pool):
    return cold_job


@pytest.fixture
def faults(undisturbed, monkeypatch):
    yield (injected := Faults(monkeypatch))
    assert injected.have_all_fired()


@pytest.fixture(autouse=True)
def without_ray():
    """Overrides the fixture that keeps the other tests off Ray."""


@pytest.fixture
def quantize(quantize, warm_pool):
    return quantize
