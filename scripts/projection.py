"""Project a DeepSeek-V3 job onto clusters of H100s. This is arithmetic, not a measurement.

python scripts/projection.py [--gpus 8 32 128] [--flat-sums]

The real plan, layer loop and scheduler run on a simulated clock. Only the tasks are stood in for: each takes the time
that its operations and bytes need at the rates below. A node has 8 GPUs, which share its network and storage links and
fetch each object or file once. The first MoE layers are simulated, and the rest are taken to be like the last of them.
"""

import argparse
import asyncio
import selectors
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import random_model

from rayquant.actors.messages import LayerSums, Result, Solved, Stored, Usage
from rayquant.actors.pool import Order, Pool
from rayquant.actors.scheduler import Scheduler, Slot
from rayquant.blueprint import Cluster, Hardware, Node, Plan
from rayquant.calibration.rows import Rows
from rayquant.formats.containers.safetensors import Part
from rayquant.pipeline import sums
from rayquant.pipeline.dispatch import supervised
from rayquant.pipeline.layer_loop import LayerLoop
from rayquant.pipeline.monitoring.stage_clock import StageClock
from rayquant.pipeline.planning.planner import Planner
from rayquant.pipeline.source import Source
from rayquant.settings import Settings

BF16, TF32, CHOLESKY = 500e12, 200e12, 20e12  # operations a second
ROUNDINGS = 20e9  # of one weight under one grid, a second
HOST_LINK, NETWORK, STORAGE = 10e9, 25e9, 5e9  # bytes a second: for each GPU, each node, and each node
CALL_SECONDS, GPUS_PER_NODE = 0.003, 8
ROWS, LENGTH, SIMULATED_LAYERS = 512, 4096, 6
ATTENTION_OPERATIONS = LENGTH * 128 * (192 + 128)  # for each token


@dataclass
class Cost:
    seconds: float = 0.0
    inputs: Sequence[Stored] = field(default_factory=list)
    files: dict[object, float] = field(default_factory=dict)
    outputs: list[float] = field(default_factory=list)
    receipt: Any = None


class Costs:
    """A method for each task, with its name and its arguments. A payload's reference holds its size."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.hidden = plan, plan.layers[0].hidden
        self.part = Solved(Part("", ""))

    def embed(self, shards, streams) -> Cost:
        size = 2 * self.hidden * sum(batch.size for shard in shards for batch in shard)
        return Cost(files={"embedding": 2 * 129280 * self.hidden}, outputs=[size] * len(streams))

    def survey(self, layer, sites, lane) -> Cost:
        cost, grams = self._through(layer, lane, packed=False), [site.columns**2 for site in sites]
        cost.seconds += self._tokens(lane) * sum(grams) / BF16
        cost.outputs += [4 * site.columns**2 / stripes for site, stripes in sites.items() for _ in range(stripes)]
        return cost

    def advance(self, weights, lane) -> Cost:
        return self._through(weights.layer, lane, packed=True)

    def compare_layer(self, weights, lane, source) -> Cost:
        ours, theirs = (self._through(weights.layer, lane, packed) for packed in (True, False))
        inputs, files = [lane.activations, source.activations], ours.files | theirs.files
        return Cost(ours.seconds + theirs.seconds, inputs, files, 2 * ours.outputs, LayerSums(1, 0.0, 0, 0))

    def observe(self, weights, site, stripes, scales, lane, source) -> Cost:
        columns, rows = site.columns, site.linears[0].rows if site.residual else site.columns
        products = columns**2 + (4 if site.residual else 2) * rows * columns
        seconds = self._tokens(lane) * products / BF16 + 2 * self._up_to(weights.layer, site, lane)
        inputs = [lane.activations] * (site == self.plan.layers[weights.layer].sites[0])
        return Cost(seconds, inputs, outputs=[4 * columns * (columns + rows) / stripes] * stripes)

    def add(self, sums) -> Cost:
        return Cost(inputs=list(sums), outputs=[sums[0].reference.size])

    def choose_scales(self, layer, site, total) -> Cost:
        return Cost(site.columns**3 / 3 / CHOLESKY, total.stripes, outputs=[4 * site.columns])

    def fold_floats(self, *_) -> Cost:
        return Cost(receipt=self.part)

    def solve_tile(self, layer, site, tile, total, scales) -> Cost:
        return Cost(
            self._solving(tile.rows, site.columns), total.stripes, outputs=[tile.rows * site.columns], receipt=[]
        )

    def join_tiles(self, layer, site, tiles) -> Cost:
        return Cost(sum(tile.reference.size for tile in tiles) / 2 / STORAGE, list(tiles), receipt=self.part)

    def refit_routers(self, layer, site, total, scales) -> Cost:
        return Cost(site.columns**3 / 3 / CHOLESKY, total.stripes, receipt=self.part)

    def route(self, weights, lane, source) -> Cost:
        structure, tokens, groups = (
            self.plan.layers[weights.layer],
            self._tokens(lane),
            self.plan.solved_groups(weights.layer),
        )
        kept = min(
            tokens * structure.experts.top_k / structure.experts.count,
            self._share(lane) * self.plan.recipe.max_expert_tokens,
        )
        sizes = [self._share(lane) * 1024 * 4 * self.hidden, *(len(group) * kept * 6 * self.hidden for group in groups)]
        seconds = 2 * self._up_to(weights.layer, structure.sites[-1], lane)
        return Cost(seconds, outputs=sizes, receipt=[1] * structure.experts.count)

    def solve_group(self, layer, inputs) -> Cost:
        experts, count = self.plan.layers[layer].experts, len(inputs.ids)
        hidden, width, rows = (
            experts.hidden,
            experts.width,
            sum(one.reference.size for one in inputs.rows) / 6 / self.hidden,
        )
        products = rows * (3 * hidden**2 + 10 * hidden * width + 4 * width**2)
        seconds = products / BF16 + count * (self._solving(2 * width, hidden) + self._solving(hidden, width))
        weights = 3 * count * hidden * width
        stored = [*inputs.rows, *inputs.unrouted, *inputs.pooled.stripes]
        return Cost(seconds + weights / 2 / STORAGE + weights / HOST_LINK, stored, receipt=self.part)

    def _through(self, layer: int, lane, packed: bool) -> Cost:
        structure, tokens = self.plan.layers[layer], self._tokens(lane)
        expert = 3 * self.hidden * structure.experts.width if structure.experts else 0
        used, held = (expert * getattr(structure.experts, name, 0) for name in ("top_k", "count"))
        dense = sum(linear.rows * linear.columns for linear in structure.linears)
        size = (dense + held) * (0.52 if packed else 1)
        seconds = tokens * (2 * (dense + used) + ATTENTION_OPERATIONS) / BF16 + size / HOST_LINK
        return Cost(seconds, [lane.activations], {(layer, packed): size}, [lane.activations.reference.size])

    def _up_to(self, layer: int, site, lane) -> float:
        """Passes that were not kept start again from the layer's input."""
        sites = self.plan.layers[layer].sites
        before = sites[: sites.index(site)]
        operations = sum(2 * linear.rows * linear.columns for earlier in before for linear in earlier.linears)
        operations += ATTENTION_OPERATIONS * any(one.tap.endswith("o_proj") for one in (*before, site))
        return max(0, self._tokens(lane) - self.plan.execution.resident_tokens) * operations / BF16

    def _solving(self, rows: int, columns: int) -> float:
        return 2 * columns**3 / 3 / CHOLESKY + 7 * rows * columns**2 / TF32 + 9 * rows * columns / ROUNDINGS

    def _tokens(self, lane) -> float:
        return lane.activations.reference.size / 2 / self.hidden

    def _share(self, lane) -> float:
        return self._tokens(lane) / self.plan.execution.tokens


@dataclass(eq=False)
class Payload:
    size: float


class SimulatedPool(Pool):
    def __init__(self, plan: Plan, gpus: int) -> None:
        self.listener, self._loop, self._calls = lambda event: None, asyncio.get_running_loop(), set()
        self._scheduler, self.costs, self.gpus = Scheduler(), Costs(plan), gpus
        self._members = {n: SimpleNamespace(number=n, loss=self._loop.create_future()) for n in range(gpus)}
        for number in range(gpus):
            self._scheduler.add(Slot(number, "dense"))
        self.free_at, self.arrivals = defaultdict(float), {}
        self.running, self.idle, self.moved, self._last = Counter(), Counter(), Counter(), 0.0

    async def _call(self, order: Order, slot: Slot, member: Any) -> Result:
        cost, node, now = (
            getattr(self.costs, order.task.__name__)(*order.arguments),
            slot.actor // GPUS_PER_NODE,
            self._loop.time(),
        )
        self._account(order, +1)
        remote = [one for one in cost.inputs if one.node != node]
        arrived = max([now, *(self._arrival(node, o.reference, o.reference.size, NETWORK, o.node) for o in remote)])
        read = max([now, *(self._arrival(node, name, size, STORAGE) for name, size in cost.files.items())])
        copied = sum(one.reference.size for one in cost.inputs) + sum(cost.outputs)
        # Reads run ahead of the work.
        await asyncio.sleep(max(arrived + cost.seconds + copied / HOST_LINK, read) - now + CALL_SECONDS)
        self._account(order, -1)
        payloads = tuple(Stored(Payload(size), slot.actor, node) for size in cost.outputs)
        return Result(cost.receipt, payloads, Usage(0.0, 0, 0, 0), slot.actor)

    def _arrival(self, node: int, thing: object, size: float, rate: float, sender: int | None = None) -> float:
        if (node, thing) not in self.arrivals:
            links = [("storage", node)] if sender is None else [("in", node), ("out", sender)]
            for link in links:
                self.free_at[link] = max(self.free_at[link], self._loop.time()) + size / rate
            self.arrivals[node, thing] = max(self.free_at[link] for link in links)
            self.moved["read" if sender is None else "received"] += size
        return self.arrivals[node, thing]

    def _account(self, order: Order, change: int) -> None:
        """The time of idle GPUs is put down to the tasks that are running meanwhile."""
        busy, now = self.running.total(), self._loop.time()
        for name, count in self.running.items():
            self.idle[name] += (now - self._last) * (1 - busy / self.gpus) * count / max(1, busy)
        self.running[order.task.__name__] += change
        self._last = now


class SimulatedClock(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of waiting for it."""

    def __init__(self) -> None:
        loop, self.now = self, 0.0

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                loop.now += timeout or 0
                return []

        super().__init__(Selector())

    def time(self) -> float:
        return self.now


async def project(planner: Planner, gpus: int) -> str:
    hardware = Hardware("cuda", "H100", True, 80 << 30, {})
    plan = planner.plan(Cluster(hardware, 8, (Node("", gpus, 0, 0),)))
    pool, marks = SimulatedPool(plan, gpus), []

    def mark(*_: object) -> None:
        marks.append((asyncio.get_running_loop().time(), pool.moved.copy(), pool.idle.copy()))
        if len(marks) == SIMULATED_LAYERS:
            job.cancel()

    work = SimpleNamespace(latest_save=lambda: None, commit=lambda *_: None)
    loop = LayerLoop(plan, {}, work, planner.settings, [], len(plan.layers), mark, StageClock())
    rows = Rows(planner.data.rows.calibration, planner.data.rows.checks)
    job = asyncio.create_task(supervised(pool, lambda tasks: loop.run(tasks, rows)))
    await asyncio.wait([job])
    job.cancelled() or job.result()
    (start, moved_before, idle_before), (end, moved, idle) = marks[-2:]
    layer, idle, nodes = end - start, idle - idle_before, gpus / GPUS_PER_NODE
    traffic = [f"{(moved - moved_before)[kind] / nodes / 1e9:.0f}" for kind in ("read", "received")]
    waits = ", ".join(f"{name} {seconds:.1f}" for name, seconds in idle.most_common(3))
    minutes = (end + layer * (len(plan.layers) - SIMULATED_LAYERS)) / 60
    return (
        f"| {gpus} | {layer:.0f} | {minutes:.0f} | {1 - idle.total() / layer:.0%} | {' | '.join(traffic)} | {waits} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 32, 128])
    parser.add_argument("--flat-sums", action="store_true", help="let one task add up all lanes' Gram matrices")
    args = parser.parse_args()
    if args.flat_sums:
        sums.FAN_IN, sums.MOST_STRIPES = 1 << 20, 1
    with tempfile.TemporaryDirectory() as folder:
        random_model.write_model("deepseek-v3", Path(folder), None, None, fp8=True, hollow=True)
        rows = [{"input_ids": np.ones(LENGTH, dtype=int).tolist()}] * (ROWS + 4)
        planner = Planner(Settings(calibration=rows, samples=ROWS, save_every=1e9), Source.open(folder, download=False))
    print(
        "| GPUs | Seconds for an MoE layer | Minutes in all | Busy | GB read | GB received | Longest waits, seconds |"
    )
    print("|---" * 7 + "|")
    for gpus in args.gpus:
        with asyncio.Runner(loop_factory=SimulatedClock) as runner:
            print(runner.run(project(planner, gpus)), flush=True)


if __name__ == "__main__":
    main()
