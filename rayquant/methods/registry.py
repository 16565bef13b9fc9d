from dataclasses import replace
from functools import partial
from typing import Protocol

from rayquant.methods import awq, gptq, paroquant, refined
from rayquant.methods.base import Method
from rayquant.methods.recipe import CalibrationMode

_REFINED = Method(CalibrationMode.PAIRED, refined.solve, refined.channel_scales, refined.refit)
METHODS = {
    "rtn": Method(CalibrationMode.DATA_FREE, hessian_copies=0, weight_copies=4),
    "awq": Method(CalibrationMode.SOURCE_INPUTS, awq.solve, awq.channel_scales, hessian_copies=2, weight_copies=4),
    "gptq": Method(CalibrationMode.SEQUENTIAL, gptq.solve, weight_copies=6),
    "refined": _REFINED,
    "tuned": replace(_REFINED, solve=partial(refined.solve, grids=16, sweeps=2), weight_copies=12),
    "paroquant": replace(_REFINED, solve=paroquant.solve, hessian_copies=5, weight_copies=9),
    # What sets it apart is its scheme, whose 8-bit activations the channel scales allow for.
    "qqq": _REFINED,
}


class MethodChoice(Protocol):
    """Settings, or a recipe."""

    @property
    def method(self) -> str: ...

    @property
    def always_calibrates(self) -> bool: ...


def mode_of(job: MethodChoice) -> CalibrationMode:
    mode = METHODS[job.method].mode
    return CalibrationMode.SOURCE_INPUTS if job.always_calibrates and mode is CalibrationMode.DATA_FREE else mode
