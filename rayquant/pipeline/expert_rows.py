"""How the experts' calibration rows get from the lanes to the groups' tasks."""

from collections.abc import Sequence
from typing import Any

from rayquant.actors import routing_tasks
from rayquant.actors.messages import GroupRows, LaneRows, Quota, Result, RoutedCounts, Selection
from rayquant.actors.scheduler import Near
from rayquant.events import Stage
from rayquant.pipeline.dispatch import Dispatcher

Routed = Result[RoutedCounts]
"""Of a task whose last two payloads are those of a `LaneRows`."""


def select(counts: Sequence[RoutedCounts], experts: range, cap: int) -> list[Selection]:
    """For each lane. An expert keeps all its own tokens up to the `cap`, and lent ones fill what is left."""
    own = [_quotas([lane.own[expert] for lane in counts], cap) for expert in experts]
    lent = [
        _quotas([lane.lent[expert] for lane in counts], cap - quotas[0].kept)
        for expert, quotas in zip(experts, own, strict=True)
    ]
    return [
        Selection(experts, [quotas[lane] for quotas in own], [quotas[lane] for quotas in lent])
        for lane in range(len(counts))
    ]


async def rows_by_group(
    tasks: Dispatcher, layer: int, lanes: Sequence[Routed], groups: Sequence[range], cap: int, gathers_ahead: bool
) -> list[GroupRows]:
    """With `gathers_ahead` each group gets a copy of its rows. Otherwise it reads them from the lanes' own."""
    if not lanes:
        return [[] for _ in groups]
    rows = [LaneRows(*lane.payloads[-2:]) for lane in lanes]
    selections = [select([lane.receipt for lane in lanes], experts, cap) for experts in groups]
    if not gathers_ahead:
        return [list(zip(rows, group, strict=True)) for group in selections]

    async def gather(lane: LaneRows, own: Sequence[Selection]) -> Sequence[Any]:
        stage = Stage("gathering experts' rows", layer)
        home = Near(lane.matrices.actor)
        result = await tasks.run(stage, routing_tasks.gather_groups, lane, own, payloads=len(groups), home=home)
        return result.payloads

    by_lane = await tasks.gathered(map(gather, rows, zip(*selections, strict=True)))
    return list(zip(*by_lane, strict=True))


def _quotas(counts: Sequence[int], cap: int) -> list[Quota]:
    total = sum(counts)
    quotas = []
    before = 0
    for count in counts:
        quotas.append(Quota(before, total, min(total, cap)))
        before += count
    return quotas
