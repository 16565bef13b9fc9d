from dataclasses import replace
from functools import partial
from typing import Protocol

from rayquant.methods import awq, gptq, paroquant, refined
from rayquant.methods.problem import Method

_REFINED = Method("both", refined.solve, refined.channel_scales, refined.refit)
METHODS = {
    "rtn": Method("nothing"),
    "awq": Method("source", awq.solve, awq.channel_scales),
    "gptq": Method("quantized", gptq.solve),
    "refined": _REFINED,
    "tuned": replace(_REFINED, solve=partial(refined.solve, grids=16, sweeps=2)),
    "paroquant": replace(_REFINED, solve=paroquant.solve),
    # What sets it apart is its scheme, whose 8-bit activations the channel scales allow for.
    "qqq": _REFINED,
}


class Choice(Protocol):
    @property
    def method(self) -> str: ...

    @property
    def adapter_rank(self) -> int: ...


def method_of(job: Choice) -> Method:
    """An adapter needs Gram matrices even where the rounding needs none."""
    method = METHODS[job.method]
    return replace(method, calibrates_on="source") if job.adapter_rank and not method.solve else method
