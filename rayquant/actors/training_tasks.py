"""Training a layer's rounded weights against the source's stream: the dense linears together, and each expert alone."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rayquant.actors.expert_statistics import BothStreams
from rayquant.actors.messages import Lane, Outcome, Solved, Weights
from rayquant.actors.passes import batch_pairs
from rayquant.actors.rounding import PartBuilder, Piece
from rayquant.actors.routed_rows import ExpertRows, RoutedRows
from rayquant.actors.worker import Worker
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.training import Loss, relative_loss, train
from rayquant.models.forward.experts import ExpertGroup
from rayquant.models.forward.layer_state import Call, hidden_states
from rayquant.models.forward.partial import BatchRun
from rayquant.models.hf.meta_model import installed

_EXPERT_BATCH_ROWS = 2048


def train_linears(worker: Worker, weights: Weights, lanes: Sequence[tuple[Lane, Lane]]) -> Outcome[Solved]:
    """`lanes` pairs ours with the source's, and the last pair is held out. Both sides leave out the routed experts."""
    layer, teacher = (worker.load(one)[0].layer for one in (weights, Weights(weights.layer)))
    treatments, names, skeleton = worker.recipe.treatments[weights.layer], worker.names(weights), worker.skeleton
    linears = [linear for linear in layer.structure.linears if treatments[linear.name].trains]
    schemes = [treatments[linear.name].scheme for linear in linears]

    def loss(call: Call, wanted: Tensor, values: list[Tensor]) -> Tensor:
        tensors = {linear.key: value.to(skeleton.dtype) for linear, value in zip(linears, values, strict=True)}
        with installed(layer.module, tensors):
            return relative_loss(hidden_states(BatchRun(layer, call).output()), wanted)

    def losses(pairs: Sequence[tuple[Lane, Lane]]) -> list[Loss]:
        found: list[Loss] = []
        room = worker.plan.execution.resident_tokens
        for ours, source in (
            batches for pair in pairs for batches in batch_pairs(*(lane.activations.get() for lane in pair))
        ):
            if found and (room := room - ours.ids.numel()) < 0:
                break
            wanted = hidden_states(BatchRun(teacher, skeleton.call(weights.layer, *source)).output())
            found.append(partial(loss, skeleton.call(weights.layer, *ours), wanted))
        return found

    checkpoint, builder = worker.checkpoint(weights), PartBuilder(worker, weights.layer)
    start = [checkpoint.read_packed(names.module(linear), worker.device) for linear in linears]
    trained = train(start, schemes, losses(lanes[:-1]), losses(lanes[-1:]), worker.recipe.seed)
    for linear, weight, scheme in zip(linears, trained, schemes, strict=True):
        builder.add(Piece(names.module(linear), weight, scheme))
    return builder.finish("trained")


def train_expert(
    worker: Worker,
    calibration: BothStreams,
    held_out: RoutedRows,
    group: ExpertGroup,
    index: int,
    start: Sequence[Quantized],
    scheme: Scheme,
) -> list[Quantized]:
    """`start` holds each projection of the `index`-th expert of `group`, which supplies the biases."""
    dtype, alone = worker.skeleton.dtype, group.select(index)

    def loss(inputs: Tensor, gates: Tensor, wanted: Tensor, values: list[Tensor]) -> Tensor:
        expert = replace(alone, first=torch.cat(values[:-1]).to(dtype)[None], down=values[-1].to(dtype)[None])
        return (expert.weighted_outputs(0, inputs, gates) - wanted).square().sum()

    def losses(rows: ExpertRows) -> list[Loss]:
        wanted, count = calibration.wanted_outputs(index, rows), math.ceil(len(rows.inputs) / _EXPERT_BATCH_ROWS)
        batches = (slice(offset, None, count) for offset in range(count))
        return [partial(loss, rows.inputs[batch], rows.gates[batch], wanted[batch]) for batch in batches]

    batches, judges = losses(calibration.routed.of(group.ids[index])), losses(held_out.of(group.ids[index]))
    return train(start, [scheme] * len(start), batches, judges, worker.recipe.seed)
