"""Run one job, and print as JSON its time, memory and traffic beside what `plan` foretold. Linux only.

python scripts/benchmarks/measure_job.py MODEL OUT --calibration ROWS.jsonl [--nodes 3] [--kill-node] [NAME=VALUE ...]

With --nodes, that many nodes start on this machine, each with one single-thread actor. --kill-node crashes the first
of them halfway through the first layer's experts. Memory is sampled ten times a second. A process's own memory is its
resident pages without the object store's, and the store's is the pages of its file that were ever used.
"""

import argparse
import itertools
import json
import math
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path

import psutil

import rayquant
from rayquant.events import Event, LayerDone, Notice, Started, TaskDone
from rayquant.formats.containers.safetensors import read_model_headers
from rayquant.storage import Folder

sys.path.append(str(Path(__file__).parents[1]))
from local_cluster import local_cluster

GIB = 2**30


def kilobytes(path: str) -> dict[str, int]:
    return {name: 1024 * int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", Path(path).read_text())}


class MemoryWatch(threading.Thread):
    def __init__(self, spill: Path) -> None:
        super().__init__(daemon=True)
        self.spill = spill
        self.peaks = Counter[str]()

    def run(self) -> None:
        driver = psutil.Process()
        processes = []
        for tick in itertools.count():
            with suppress(OSError, psutil.Error):
                if tick % 10 == 0:
                    processes = [(process.pid, process.name()) for process in (driver, *driver.children(True))]
                    self.peaks |= Counter(spill=sum(file.stat().st_size for file in self.spill.rglob("*")))
                self._sample(processes, driver.pid)
            time.sleep(0.1)

    def _sample(self, processes: list[tuple[int, str]], driver: int) -> None:
        found = {(pid, name): kilobytes(f"/proc/{pid}/status") for pid, name in processes if psutil.pid_exists(pid)}
        own = {key: sizes.get("RssAnon", 0) + sizes.get("RssFile", 0) for key, sizes in found.items()}
        # Libraries' pages are shared, so they count once.
        heaps = sum(s.get("RssAnon", 0) for s in found.values()) + max(s.get("RssFile", 0) for s in found.values())
        files = (file for pid, name in processes if name == "raylet" for file in Path(f"/proc/{pid}/fd").iterdir())
        store = 512 * sum(file.stat().st_blocks for file in files if str(file.readlink()).startswith("/dev/shm/plasma"))
        self.peaks |= Counter(
            total=heaps + store,
            without_store=heaps,
            store=store,
            actor=max((size for (_, name), size in own.items() if name.startswith("ray::Actor")), default=0),
            driver=next(size for (pid, _), size in own.items() if pid == driver),
        )


def needed_bytes(model: Folder, out: Folder, nodes: int, tokens: int, groups: int) -> tuple[float, float]:
    """What `refined` has to read and to receive on each node, with shards and experts shared evenly.

    A node reads each layer's source and packed weights for the forward pass, and its share of them for the experts
    and the held-out set. For each of its groups it receives, as three bf16 matrices, the other nodes' tokens that go to
    any of the group's experts. It also receives its share of the nine matrices of a Hessian's size.
    """
    config = json.loads(model.read("config.json"))
    source, packed = ({k: e for k, e in read_model_headers(f).items() if ".layers." in k} for f in (model, out))
    experts = sum(entry.nbytes for key, entry in source.items() if ".experts." in key)
    weights = sum(entry.nbytes for entries in (source, packed) for entry in entries.values())
    count = config.get("num_local_experts") or config["num_experts"]
    top_k = config["num_experts_per_tok"]
    reached = 1 - math.comb(count - count // groups, top_k) / math.comb(count, top_k)
    rows = groups / nodes * tokens * reached * 3 * 2 * config["hidden_size"]
    received = config["num_hidden_layers"] * (rows + 9 * 4 * config["hidden_size"] ** 2) * (nodes - 1) / nodes
    return weights + (weights + experts) / nodes, received


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--nodes", type=int, default=0)
    parser.add_argument("--kill-node", action="store_true")
    args = parser.parse_intermixed_args()
    settings = {"calibration": args.calibration} | dict(pair.split("=", 1) for pair in args.settings)
    tasks: list[TaskDone] = []
    marks = {}
    notices = []
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        spill = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        watch = MemoryWatch(spill)
        nodes = []
        if args.nodes:
            cluster = stack.enter_context(local_cluster(num_cpus=0, object_spilling_directory=str(spill)))
            nodes = [cluster.add_node(num_cpus=1, object_store_memory=2 * GIB) for _ in range(args.nodes)]
            settings |= {"threads": 1}
        place = {"address": cluster.address} if args.nodes else {"spill_dir": spill}

        def listen(event: Event) -> None:
            match event:
                case Started():
                    marks.setdefault("first", time.time())
                case LayerDone():
                    marks["last"] = time.time()
                case Notice(message):
                    notices.append(message)
                case TaskDone():
                    tasks.append(event)
                    solved = sum(task.stage.name.startswith("solving experts") for task in tasks)
                    if args.kill_node and solved == 16 and "killed" not in marks:
                        marks["killed"] = time.time()
                        cluster.crash(nodes[0])

        watch.start()
        summary = rayquant.quantize(args.model, args.out, on_event=listen, **settings, **place)
        peaks = dict(watch.peaks)
    forecast = rayquant.plan(args.model, **settings, **({"workers": args.nodes} if args.nodes else {}))
    print(json.dumps(figures(args, summary, forecast, tasks, marks, peaks) | {"notices": notices[1:]}, indent=1))


def figures(args, summary, forecast, tasks: list[TaskDone], marks: dict[str, float], peaks: dict[str, int]) -> dict:
    span = marks["last"] - marks["first"]
    busy = Counter()
    stages = Counter()
    read = Counter()
    received = Counter()
    for task in tasks:
        busy[task.actor] += task.seconds * (task.role != "storage")
        stages[re.sub(r" [\d-]+$", "", task.stage.name)] += task.seconds
        read[task.node] += task.read_bytes
        received[task.node] += task.received_bytes
    routed = [record.tokens for record in summary.report.records if record.expert is not None and record.layer == 0]
    result = {
        "seconds": round(summary.seconds, 1),
        "seconds in layers": round(span, 1),
        "tokens": summary.tokens,
        "fewest and most tokens for an expert": [min(routed, default=0), max(routed, default=0)],
        "peak GiB": {name: round(size / GIB, 2) for name, size in peaks.items()},
        "planned GiB": {
            "actor": round(forecast.actor_memory_bytes / GIB, 2),
            "store": round(forecast.object_store_bytes / GIB, 2),
        },
        "output bytes, and planned": [summary.weight_bytes, forecast.output_bytes],
        "busy": {actor: round(seconds / span, 3) for actor, seconds in busy.items()},
        "actor seconds": {name: round(seconds, 1) for name, seconds in stages.most_common()},
        "GiB read, received": {node: [round(count[node] / GIB, 2) for count in (read, received)] for node in read},
    }
    if args.nodes:
        groups = len({task.stage.name for task in tasks if task.stage.name.startswith("solving experts")})
        needed = needed_bytes(Folder.at(args.model), Folder.at(args.out), args.nodes, summary.tokens, groups)
        result["GiB needed"] = [round(size / GIB, 2) for size in needed]
    return result


if __name__ == "__main__":
    main()
