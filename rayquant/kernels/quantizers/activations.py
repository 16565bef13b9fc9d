"""A linear's input as the engines' kernels round it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rayquant.kernels.fast_path import Draws, FastPath
from rayquant.kernels.quantizers.elements import (
    E2M1,
    E4M3,
    E8M0,
    INT8_LARGEST,
    SCALE_TYPES,
    Element,
    Floats,
    round_within_,
)
from rayquant.kernels.quantizers.fp4 import MXFP4_REACH
from rayquant.kernels.quantizers.scheme import Activations

_SMALLEST_SCALE = 1e-30


class InputGrid(NamedTuple):
    """Scales are made at run time, from each group's largest magnitude."""

    group_size: int
    """-1 for a whole token."""
    element: Floats | None
    """None for int8."""
    reach: float
    """The level that the largest magnitude goes to, before the scale is rounded."""
    scale_type: Element = SCALE_TYPES["float32"]


INPUT_GRIDS: dict[Activations, InputGrid] = {
    "int8": InputGrid(-1, None, INT8_LARGEST),
    "fp8": InputGrid(-1, E4M3, E4M3.highest),
    "fp8-group": InputGrid(128, E4M3, E4M3.highest),
    "mxfp4": InputGrid(32, E2M1, MXFP4_REACH, E8M0),
    # Under a global scale that is a power of two, and that leaves room at both ends, only E4M3's mantissa counts.
    "nvfp4": InputGrid(16, E2M1, E2M1.highest, Floats(8, E4M3.mantissa_bits, E8M0.highest)),
}
STATIC_NVFP4 = INPUT_GRIDS["nvfp4"]._replace(scale_type=E4M3)


class InputRounding(NamedTuple):
    kind: Activations
    global_scale: Tensor | None = None
    """NVFP4's `input_global_scale`: [1], or [tokens, 1]. While none has been chosen, nothing is clipped."""

    def __call__(self, inputs: Tensor) -> Tensor:
        """For tokens [..., K]. Gradients pass as if there were no rounding."""
        if not inputs.numel():
            return inputs
        tokens = inputs.detach().reshape(-1, inputs.shape[-1])
        grid = INPUT_GRIDS[self.kind]
        global_scales = None
        if self.global_scale is not None:
            grid = STATIC_NVFP4
            global_scales = self.global_scale.to(inputs.device).expand(len(tokens), 1)
        round_tokens = ROUND_TOKENS.on(inputs.device, grid, inputs.dtype)
        rounded = round_tokens(tokens, global_scales, grid).view(inputs.shape)
        return rounded + (inputs - inputs.detach()) if inputs.requires_grad else rounded


def _round_tokens(tokens: Tensor, global_scales: Tensor | None, grid: InputGrid) -> Tensor:
    columns = tokens.shape[1]
    width = columns if grid.group_size == -1 else grid.group_size
    whole_groups = pad(tokens, (0, -columns % width)) if columns % width else tokens
    groups = whole_groups.unflatten(1, (-1, width))
    scales = groups.abs().amax(-1).float().div_(grid.reach)
    if global_scales is not None:
        scales *= global_scales
    round_within_(scales, grid.scale_type, _SMALLEST_SCALE, grid.scale_type.highest)
    if global_scales is not None:
        scales /= global_scales
    scales = scales.clamp_(min=_SMALLEST_SCALE)[..., None]

    levels = groups / scales
    if grid.element:
        round_within_(levels, grid.element, grid.element.lowest, grid.element.highest)
    else:
        levels.round_()
    return levels.mul_(scales).flatten(1)[:, :columns].to(tokens.dtype).contiguous()


def _trials(draws: Draws, grid: InputGrid, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    tokens = draws.normal(5, 300) * draws.normal(5, 1).mul(3).exp()
    tokens[0, :128] = 0
    global_scales = draws.normal(5, 1).mul(3).exp() if grid == STATIC_NVFP4 else None
    yield tokens.to(dtype), global_scales, grid


ROUND_TOKENS = FastPath(_round_tokens, "round_tokens:round_tokens", _trials)
