"""Limits on a config's sizes, far above any real model's, so that a damaged one cannot exhaust time or memory."""

import re
from collections.abc import Iterator
from typing import Any

from rayquant.errors import RayquantError

# The first pattern that matches a setting's name gives its most.
_LIMITS = {
    r"(.*_)?(n|num)_(.*_)?(layers?|blocks)|.*_layers|depth": 1024,
    r"(.*_)?(n|num)_(.*_)?experts?(_per_tok(en)?)?|.*_experts": 1 << 16,
    r".*heads?|n_groups?|hc_mult": 1 << 14,
    r".*vocab.*": 1 << 26,
    r".*(positions?|position_embeddings|seq_len(gth)?)|n_ctx": 1 << 27,
    r".*(hidden_size|intermediate_size|_dim|_rank|state_size).*|d_(model|inner|ff|state)|n_(embd|inner)|dim": 1 << 20,
}
_MOST_NESTING = 32


def check_limits(settings: dict[str, Any], file: object) -> None:
    for name, value in _numbers(settings, "", file, _MOST_NESTING):
        most = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)), None)
        if most and value > most:
            raise RayquantError(f"In {file}, {name!r} is {value:,}, above the limit of {most:,}.")


def _numbers(value: Any, name: str, file: object, room: int) -> Iterator[tuple[str, int]]:
    if not room:
        raise RayquantError(f"{file} is nested more deeply than the limit of {_MOST_NESTING} levels.")
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _numbers(member, str(key)[-100:], file, room - 1)
    elif isinstance(value, list):
        for member in value:
            yield from _numbers(member, name, file, room - 1)
    elif isinstance(value, int) and value > min(_LIMITS.values()):
        yield name, value
