"""A Ray cluster of several nodes on this machine, confined to loopback, for the benchmarks and the tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rayquant.actors.ray_session import LOOPBACK, environment, loopback_environment

STORE_BYTES = 1 << 30


class LocalCluster:
    def __init__(self, home: Path, head: dict[str, Any]) -> None:
        from ray.cluster_utils import Cluster

        self.home = home
        self.cluster = Cluster()
        self.head = self.add_node(include_dashboard=False, **head)
        self.address: str = self.cluster.address

    def add_node(self, **options: Any) -> Any:
        defaults = {"node_ip_address": LOOPBACK, "num_gpus": 0, "object_store_memory": STORE_BYTES}
        with environment({"HOME": str(self.home)}):
            return self.cluster.add_node(**defaults | options)

    def crash(self, node: Any) -> None:
        self.cluster.remove_node(node, allow_graceful=False)


@contextmanager
def local_cluster(**head: Any) -> Iterator[LocalCluster]:
    with loopback_environment() as home:
        started = LocalCluster(home, head)
        try:
            yield started
        finally:
            started.cluster.shutdown()
