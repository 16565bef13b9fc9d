"""Adding up the lanes' statistics. Each is cut into stripes of rows, so that many actors add at once."""

from collections.abc import Sequence
from typing import Any

from rayquant.actors import statistics_tasks
from rayquant.actors.messages import Stored, Striped
from rayquant.events import Stage
from rayquant.models.structure import Site
from rayquant.pipeline.dispatch import Dispatcher

# A power of two, so that the sum follows the same tree as within a lane. A task reads one whole matrix's worth.
FAN_IN = MOST_STRIPES = 16
_LEAST_STRIPE_ROWS = 64


def stripes_for(site: Site, lanes: int) -> int:
    return max(1, min(MOST_STRIPES, lanes, site.columns // _LEAST_STRIPE_ROWS))


async def added(tasks: Dispatcher, layer: int, lanes: Sequence[Sequence[Stored[Any]]]) -> Striped[Any]:
    """From each lane's stripes."""

    async def add(terms: Sequence[Stored[Any]]) -> Stored[Any]:
        if len(terms) > FAN_IN:
            return await add(await tasks.gathered(add(terms[at : at + FAN_IN]) for at in range(0, len(terms), FAN_IN)))
        if len(terms) == 1:
            return terms[0]
        return (await tasks.run(Stage("adding up", layer), statistics_tasks.add, terms, payloads=1)).payloads[0]

    return Striped(await tasks.gathered(map(add, zip(*lanes, strict=True))))
