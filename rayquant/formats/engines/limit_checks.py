"""Which of the known limits apply to a checkpoint."""

from collections.abc import Iterable
from dataclasses import replace

from rayquant.formats.engines.families import family_of
from rayquant.formats.engines.limits import LIMITS
from rayquant.formats.engines.output import ENGINES, SGLANG, Limit, Output
from rayquant.formats.engines.tiles import MARLIN_TILES, WIDTH_LIMITS

TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)


def obstacles(output: Output) -> dict[str, list[Limit]]:
    """For each engine, all that is known to stop it, however it is run."""
    limits = [limit for limit in _applying(output) if not limit.when]
    return {engine: [limit for limit in limits if engine in limit.engines] for engine in ENGINES}


def conditions(output: Output, engine: str) -> list[Limit]:
    """What is known to stop the engine only in some circumstance."""
    return [limit for limit in _applying(output) if limit.when and engine in limit.engines]


def _applying(output: Output) -> list[Limit]:
    return [limit for limit in (*family_of(output.family).all_limits, *LIMITS) if limit.applies(output)]


def first_obstacles(output: Output) -> dict[str, Limit | None]:
    """For each engine, the first reason why it will not load the output. None promises nothing."""
    return {engine: next(iter(limits), None) for engine, limits in obstacles(output).items()}


def only_misses_tiles(output: Output) -> bool:
    """Whether other widths would be enough for SGLang's kernels to take the output."""
    return _kernel_limits(output) == [MARLIN_TILES]


def suits_sglangs_kernels(output: Output) -> bool:
    return not _kernel_limits(output)


def _kernel_limits(output: Output) -> list[Limit]:
    return [limit for limit in LIMITS if SGLANG in limit.engines and not limit.when and limit.applies(output)]


def tensor_parallel_sizes(output: Output, split: Iterable[tuple[int, int]], heads: int | None) -> list[int]:
    """Those that suit whichever of vLLM and SGLang load the output.

    `split` holds each width that is cut over the ranks, and the group or block that must not be cut.
    """
    split = list(split)
    known = obstacles(output)
    width_limits = [limit for limit in WIDTH_LIMITS if not all(known[engine] for engine in limit.engines)]
    return [
        size
        for size in TENSOR_PARALLEL_SIZES
        if (heads or size) % size == 0
        and all(width % (size * max(1, unit)) == 0 for width, unit in split)
        and not any(limit.applies(replace(output, ranks=size)) for limit in width_limits)
    ]
