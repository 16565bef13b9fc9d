"""The engines that an output is made for."""

from collections.abc import Sequence

from rayquant.errors import RayquantError
from rayquant.formats.engines.limit_checks import obstacles
from rayquant.formats.engines.output import ENGINES, SERVERS, Limit, Output
from rayquant.formats.engines.refusals import is_made_to_fail


def targets(asked: Sequence[str]) -> list[str]:
    """From the `engine` setting."""
    return [engine for engine in ENGINES if engine.lower() in asked] if asked else list(SERVERS)


def check_targets(asked: Sequence[str], output: Output) -> None:
    """An engine that was asked for must load the output. By default, it is enough that none loads it wrongly."""
    known = obstacles(output)
    for engine in targets(asked):
        limit = next((limit for limit in known[engine] if asked or _is_refused(engine, limit, output)), None)
        if limit is None:
            continue
        outcome = "would load the result wrongly" if limit.silent and engine in SERVERS else "will not load the result"
        remedy = f"{limit.remedy}, or " if limit.remedy else ""
        other = next(name.lower() for name in (*SERVERS, "rayquant") if not known.get(name))
        raise RayquantError(
            f"{engine} {outcome}: {limit.reason}; {remedy}leave that engine out, as with --engine {other}."
        )


def _is_refused(engine: str, limit: Limit, output: Output) -> bool:
    """Where the user has no remedy, and the engine is made to fail, the output is still good for the others."""
    return limit.silent and bool(limit.remedy or not is_made_to_fail(engine, output))
