"""Training one expert's scales and codes against what it should add to the layer's sum."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.methods.moe.refined import PairedObserver
from rayquant.methods.moe.rows import ExpertRows, RoutedRows
from rayquant.methods.quantize_matrix import SolvedLinear
from rayquant.methods.training import Loss, train
from rayquant.models.forward.experts import ExpertGroup

_BATCH_ROWS = 2048


def train_expert(
    linears: Sequence[SolvedLinear],
    group: ExpertGroup,
    index: int,
    observer: PairedObserver,
    held_out: RoutedRows,
    seed: int,
) -> dict[str, Quantized]:
    """`linears` are the projections of the `index`-th expert of `group`, which supplies the biases."""
    start = [linear.weight for linear in linears if isinstance(linear.weight, Quantized)]
    if not start:
        return {}
    expert = group.select(index)

    def loss(inputs: Tensor, gates: Tensor, wanted: Tensor, weights: list[Tensor]) -> Tensor:
        *gate_up, down = weights
        candidate = replace(expert, gate_up=torch.cat(gate_up).to(inputs.dtype)[None], down=down.to(inputs.dtype)[None])
        return (candidate.weighted_outputs(0, inputs, gates) - wanted).square().sum()

    def batch_losses(rows: ExpertRows) -> list[Loss]:
        wanted = observer.wanted_outputs(index, rows)
        count = math.ceil(len(rows.inputs) / _BATCH_ROWS)
        batches = (slice(offset, None, count) for offset in range(count))
        return [partial(loss, rows.inputs[batch], rows.gates[batch], wanted[batch]) for batch in batches]

    schemes = [linear.scheme for linear in linears]
    trained = train(start, schemes, batch_losses(observer.routed.of(index)), batch_losses(held_out.of(index)), seed)
    return {linear.module: weight for linear, weight in zip(linears, trained, strict=True)}
