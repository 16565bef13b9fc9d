"""How many actors a cluster has room for, and starting them."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rayquant.errors import RayquantError
from rayquant.job_plan import Node
from rayquant.settings import ClusterSettings
from rayquant.tasks.task import Role

Resources = dict[str, float]

ACCELERATOR_RESOURCES = {"cuda": "GPU", "xpu": "GPU", "npu": "NPU"}
"""Ray's name for each kind of torch device. ROCm's is `cuda` too."""
_MOST_DEFAULT_THREADS = 8
_MEMORY_SETTINGS = {
    # Otherwise glibc hands every tensor back to the kernel, and faults its pages in again for the next. The very
    # largest do go back, since they would fragment the heap, and come as huge pages.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    "MALLOC_ARENA_MAX": "1",
    # oneDNN compiles a kernel for each number of rows that an expert gets, and by default keeps 700 MB of them.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "192",
    "LRU_CACHE_CAPACITY": "192",
}


def local_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> int:
    return min(local_cores(), _MOST_DEFAULT_THREADS)


@dataclass(frozen=True)
class Placement:
    workers: int
    device_type: str | None
    """None for GPUs of the kind that the actors' torch was built for."""
    cpus: int = 0
    """What a CPU actor reserves, which is less than its threads where the CPUs are too few."""

    @property
    def accelerator(self) -> str | None:
        """The Ray resource that each actor takes one of."""
        return ACCELERATOR_RESOURCES.get(self.device_type or "cuda")

    def room_on(self, node: Resources) -> int:
        return int(node.get(self.accelerator, 0)) if self.accelerator else int(node.get("CPU", 0)) // self.cpus


def place(nodes: list[Resources], settings: ClusterSettings, threads: int) -> Placement:
    """Fit actors on nodes with these resources. Ray itself would wait for ever for resources that are not there."""
    least = 1 + (settings.expert_workers or 0)
    device_type = settings.device or _default_device_type(nodes)
    if resource := Placement(0, device_type).accelerator:
        devices = sum(int(node.get(resource, 0)) for node in nodes)
        wanted = settings.workers or max(devices, least)
        if wanted > devices and not settings.wait_for_nodes:
            raise RayquantError(f"{wanted} workers need one {resource} each, and the cluster has {devices}.")
        return Placement(wanted, device_type)
    cores = [int(node.get("CPU", 0)) for node in nodes]
    wanted = settings.workers or max(least, sum(max(1, count // threads) for count in cores if count))
    for cpus in range(threads, 0, -1):
        if sum(count // cpus for count in cores) >= wanted or settings.wait_for_nodes:
            return Placement(wanted, "cpu", cpus)
    raise RayquantError(f"{wanted} workers need a CPU each, and the cluster has {sum(cores)}.")


def _default_device_type(nodes: list[Resources]) -> str | None:
    if any(node.get("GPU", 0) >= 1 for node in nodes):
        return None
    return "npu" if any(node.get("NPU", 0) >= 1 for node in nodes) else "cpu"


class Launcher:
    """For a process that is connected to Ray."""

    def __init__(self, settings: ClusterSettings, threads: int) -> None:
        from rayquant.actors.actor import RemoteActor

        self.settings = settings
        self.threads = threads
        self._actor = RemoteActor
        self._resources: dict[Role, str | None] = {
            "dense": settings.dense_resource,
            "experts": settings.expert_resource,
        }
        self._first_nodes = self._usable_nodes()
        for name in filter(None, () if settings.wait_for_nodes else self._resources.values()):
            if not any(name in node for node in self._first_nodes.values()):
                raise RayquantError(f"No node of the cluster has the resource {name!r}.")
        # On what is free. If that is too little, on everything, for which the actors then wait.
        self.placement = place(list(self._first_nodes.values()), settings, threads)
        # Ray has no public way to ask, so another version may lack this one.
        with suppress(ImportError, RayquantError):
            from ray._private.state import available_resources_per_node

            spare = available_resources_per_node()
            free = place([spare.get(node, {}) for node in self._first_nodes], settings, threads)
            self.placement = free if free.accelerator == self.placement.accelerator else self.placement

    def wanted(self) -> dict[Role, int]:
        """Lost actors stay wanted, which asks an autoscaler for nodes. With no set number, new nodes add to it."""
        before = sum(map(self.placement.room_on, self._first_nodes.values()))
        now = sum(map(self.placement.room_on, self._usable_nodes().values()))
        total = self.placement.workers
        experts = self.settings.expert_workers or 0
        if not self.settings.workers:
            total = max(total, min(now, total + now - before))
        return {"experts": experts, "dense": total - experts}

    def start(self, role: Role) -> Any:
        placement = self.placement
        resources: Resources = {placement.accelerator: 1} if placement.accelerator else {}
        if label := self._resources[role]:
            resources[label] = 0.001
        # NumPy's products are tiny, and its threads would spin against torch's.
        variables = {"OMP_NUM_THREADS": str(self.threads), "OPENBLAS_NUM_THREADS": "1", **_MEMORY_SETTINGS}
        variables["TRANSFORMERS_VERBOSITY"] = "error"
        if placement.cpus < self.threads and not placement.accelerator:
            variables["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads would starve the other actors
        return self._actor.options(
            num_cpus=placement.cpus,
            num_gpus=resources.pop("GPU", 0),
            resources=resources,
            runtime_env={"env_vars": variables},
        ).remote(self.threads, placement.device_type)

    def stop(self, actor: Any) -> None:
        import ray

        ray.kill(actor)

    def _usable_nodes(self) -> dict[str, Resources]:
        import ray

        names = [self._resources["dense"], *[self._resources["experts"]] * bool(self.settings.expert_workers)]
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        return {key: node for key, node in nodes.items() if any(not name or name in node for name in names)}


def describe_nodes() -> dict[str, Node]:
    """By id, each with no actors. Nodes on one machine share their host's name."""
    import ray

    return {
        node["NodeID"]: Node(
            f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})",
            0,
            *(int(node["Resources"].get(kind, 0)) for kind in ("memory", "object_store_memory")),
        )
        for node in ray.nodes()
    }
