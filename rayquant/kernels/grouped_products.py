"""Products for several experts at once. Their rows lie in runs: expert e has those from `bounds[e]` to the next."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear

from rayquant.kernels.fast_path import Draws, FastPath
from rayquant.kernels.products import gram

# grouped_mm wants rows of a multiple of 16 bytes.
_ALIGNED_COLUMNS = 8


def gathered_grams(inputs: Tensor, tokens: Tensor, gates: Tensor, bounds: Tensor) -> Tensor:
    """float32 XᵀX [E, K, K] for each run of the rows `inputs[tokens] * gates[:, None]`."""
    return GATHERED_GRAMS.on(inputs.device, inputs.dtype)(inputs, tokens, gates.to(inputs.dtype), bounds)


def can_group(inputs: Tensor, *stacks: Tensor) -> bool:
    """Whether `grouped_linear` would be a single product for these inputs with each of these stacks."""
    return (
        all(tensor.dtype == torch.bfloat16 and not tensor.requires_grad for tensor in (inputs, *stacks))
        and all(stack.is_contiguous() and stack.data_ptr() % 16 == 0 for stack in stacks)
        and all(size % _ALIGNED_COLUMNS == 0 for stack in stacks for size in stack.shape[1:])
        and GROUPED_LINEAR.on(inputs.device) is not GROUPED_LINEAR.plain
    )


def grouped_linear(inputs: Tensor, stack: Tensor, bounds: Tensor) -> Tensor:
    """Each run of `inputs` [rows, K] times its own of the weights [E, N, K], for operands that `can_group`."""
    return GROUPED_LINEAR.on(inputs.device)(inputs, stack, bounds)


def _runs(bounds: Tensor) -> list[slice]:
    return [slice(*pair) for pair in pairwise(bounds.tolist())]


def _gathered_grams(inputs: Tensor, tokens: Tensor, gates: Tensor, bounds: Tensor) -> Tensor:
    grams = [gram(inputs.index_select(0, tokens[run]).mul_(gates[run, None])) for run in _runs(bounds)]
    return grams[0][None] if len(grams) == 1 else torch.stack(grams)


def _grouped_linear(inputs: Tensor, stack: Tensor, bounds: Tensor) -> Tensor:
    return torch.cat([linear(inputs[run], weight) for run, weight in zip(_runs(bounds), stack, strict=True)])


def _one_product(inputs: Tensor, stack: Tensor, bounds: Tensor) -> Tensor:
    return grouped_mm(inputs.contiguous(), stack.mT, offs=bounds[1:].clone())


def _trial_bounds(draws: Draws) -> Tensor:
    """Runs that fill no whole tile, and empty ones."""
    return torch.tensor([0, 0, 5, 75, 75], dtype=torch.int32, device=draws.device)


def _gram_trials(draws: Draws, dtype: torch.dtype) -> Iterator[tuple[Tensor, ...]]:
    """On small whole numbers, for which every sum is exact."""
    inputs = draws.integers(-1, 2, 40, 144, dtype=dtype)
    gates = draws.integers(1, 3, 75, dtype=dtype)
    yield inputs, draws.integers(0, 40, 75, dtype=torch.int64), gates, _trial_bounds(draws)


def _linear_trials(draws: Draws) -> Iterator[tuple[Tensor, ...]]:
    inputs, stack = (draws.integers(-1, 2, *shape, dtype=torch.bfloat16) for shape in ((75, 72), (4, 40, 72)))
    yield inputs, stack, _trial_bounds(draws)


GATHERED_GRAMS = FastPath(_gathered_grams, "gram:gathered_grams", _gram_trials)
GROUPED_LINEAR = FastPath(_grouped_linear, _one_product, _linear_trials)
