"""What a job would do and need, for `plan` to show and for `quantize` to check."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from rayquant.blueprint import Cluster, Plan
from rayquant.events import Forecast, Share
from rayquant.formats import engines
from rayquant.pipeline.footprint import Footprint
from rayquant.pipeline.model_facts import module_of
from rayquant.pipeline.planning import Planner
from rayquant.storage import Folder

# The estimate may be this much too high, so only what falls short even then is refused.
_MEMORY_DOUBT = 0.75
_SAVES = 3
# Rounding the head or the embedding holds it in float32 twice, beside its codes and its decoded values.
_ROUNDING_COPIES = 4


def forecast(planner: Planner, cluster: Cluster, out: Folder | None, work: Folder | None) -> Forecast:
    plan, layout = planner.plan(cluster), planner.layout
    needs, shares = _footprint(planner, plan, cluster), tuple(_shares(planner))
    size, store = layout.output_bytes, sum(node.store_bytes for node in cluster.nodes)
    packed = sum(layout.module_bytes[module] for module in planner.scope.quantized)
    quantized = sum(
        planner.scope.candidates[m].rows * planner.scope.candidates[m].columns for m in planner.scope.quantized
    )
    return Forecast(
        headline=planner.headline(cluster),
        layers=len(plan.layers),
        rows=len(planner.data.lengths),
        tokens=sum(planner.data.lengths),
        shares=shares,
        output_bytes=size,
        bits_per_weight=8 * size / sum(share.weights for share in shares),
        bits_per_quantized_weight=8 * packed / quantized,
        workers=cluster.workers,
        actor_memory_bytes=needs.actor_bytes,
        object_store_bytes=needs.store_bytes,
        spill_bytes=max(0, needs.store_bytes - store),
        work_directory_bytes=_work_bytes(planner, needs),
        shortfalls=tuple(shortfalls(planner, plan, cluster, out, work)),
        engines={name: limit and limit.reason for name, limit in engines.verdicts(layout.for_engines).items()},
        tensor_parallel_sizes=tuple(planner.tensor_parallel_sizes()),
        cautions=tuple(planner.cautions()),
    )


def shortfalls(
    planner: Planner, plan: Plan, cluster: Cluster, out: Folder | None, work: Folder | None
) -> Iterator[str]:
    """Why the job cannot run here, each in a sentence."""
    if planner.data.shortfall:
        yield planner.data.shortfall
        return
    needs = _footprint(planner, plan, cluster)
    for node in cluster.nodes:
        if needs.actor_bytes * _MEMORY_DOUBT > (
            room := cluster.hardware.memory_bytes or node.memory_bytes // node.actors
        ):
            yield (
                f"An actor needs about {_gib(needs.actor_bytes)}, and each on node {node.name} has {_gib(room)}; "
                "lower --memory-budget or --workers."
            )
            break
    wanted = {out: planner.layout.output_bytes, work: _work_bytes(planner, needs, saves=0)}
    if out and work and work.is_within(out):
        wanted = {out: sum(wanted.values())}
    for folder, size in wanted.items():
        if folder and (free := folder.free_bytes()) is not None:
            # What an earlier run left there is part of the need.
            room = free + sum(info.size or 0 for info in folder.listing(recursive=True))
            if size > room:
                yield f"{folder} needs {_gib(size)} of disk, and has room for {_gib(room)}."


def _footprint(planner: Planner, plan: Plan, cluster: Cluster) -> Footprint:
    facts = planner.facts
    outer = max(math.prod(facts.checkpoint.weights[key].shape) for key in facts.names.outer.values())
    outer *= _ROUNDING_COPIES if planner.scope.end_schemes else 1
    samples = planner.data.draws and not (planner.data.shortfall or planner.data.are_drawn)
    workers = max(1, cluster.workers - (planner.settings.expert_workers or 0))
    return Footprint.of(plan, workers, outer, facts.weights if samples else 0)


def _work_bytes(planner: Planner, needs: Footprint, saves: int = _SAVES) -> int:
    layout = planner.layout
    return layout.output_bytes - sum(entry.nbytes for entry in layout.passed.values()) + saves * needs.save_bytes


def _shares(planner: Planner) -> Iterator[Share]:
    """Modules that differ only in their numbers are counted together."""
    scope, layout = planner.scope, planner.layout
    weights: Counter[str] = Counter()
    for key, weight in planner.facts.checkpoint.weights.items():
        weights[module_of(key)] += math.prod(weight.shape)
    totals: dict[tuple[str, str], list[int]] = {}
    for module, size in layout.module_bytes.items():
        fate, count = "FP8, as it is" if module in layout.declaration.fp8 else "float", weights[module]
        if treatment := scope.quantized.get(module):
            candidate = scope.candidates[module]
            fate, count = f"{treatment.method}, {treatment.scheme}", candidate.rows * candidate.columns
        root = planner.facts.extra_layers.get(module)
        name = f"{root}.*" if root else re.sub(r"(?<=\.)\d+(?=\.|$)", "*", module)
        total = totals.setdefault((fate, name), [0, 0, 0])
        total[:] = total[0] + 1, total[1] + count, total[2] + size
    for (fate, name), total in sorted(totals.items(), key=lambda item: -item[1][2]):
        yield Share(name, fate, *total)


def _gib(size: float) -> str:
    return f"{size / 2**30:,.3g} GiB"
