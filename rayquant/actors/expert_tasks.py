"""Solving a group of routed experts as one batch."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rayquant.actors.expert_statistics import BothStreams, OurStream, SourceStream
from rayquant.actors.messages import GroupInputs, Outcome, Weights
from rayquant.actors.rounding import Matrix, PartBuilder, check_is_fed, gets_no_solver, problem_of
from rayquant.actors.routed_rows import RoutedRows
from rayquant.actors.routing_tasks import rows_of_group
from rayquant.actors.training_tasks import train_expert
from rayquant.actors.worker import Worker
from rayquant.blueprint import Treatment
from rayquant.events import LinearRecord
from rayquant.kernels.quantizers.quantized import Quantized
from rayquant.methods.registry import METHODS
from rayquant.models.forward.experts import ExpertGroup
from rayquant.models.weights.key_mapping import projection_shapes


def solve_group(worker: Worker, layer: int, inputs: GroupInputs) -> Outcome[list[LinearRecord]]:
    """Gate and up together, then down. The payload is the part's file, for another task to write."""
    worker.shared.use_for(layer)
    source, builder = next(worker.expert_groups(Weights(layer), [inputs.ids])), PartBuilder(worker, layer)
    treatment = worker.plan.expert_treatment(layer)
    assert treatment
    firsts, downs = _matrices(worker, layer, inputs)
    for matrix in downs:
        check_is_fed(worker, matrix)
    input_scales = inputs.scales.get() if inputs.scales else None
    calibration = _calibration(worker, source, inputs, input_scales)
    down_scales = _down_scales(worker, layer, treatment, source, calibration, downs)
    group = source.rescaled(input_scales, down_scales) if calibration else source
    group = replace(group, rounds_inputs=treatment.scheme.int8_inputs and worker.recipe.rounding)
    builder.add_rounded(firsts, group.first, calibration.first() if calibration else None, treatment)
    statistics = calibration.down(replace(group, first=builder.values(firsts)), down_scales) if calibration else None
    builder.add_rounded(downs, group.down, statistics, treatment)
    if inputs.held_out and treatment.trains and isinstance(calibration, BothStreams):
        held_out = rows_of_group(worker, inputs.held_out)
        for index, pair in enumerate(zip(firsts, downs, strict=True)):
            pieces = [builder.pieces[module] for matrix in pair for module, _ in matrix.modules]
            if start := [piece.weight for piece in pieces if isinstance(piece.weight, Quantized)]:
                trained = train_expert(worker, calibration, held_out, group, index, start, treatment.scheme)
                for piece, weight in zip(pieces, trained, strict=True):
                    builder.add(piece._replace(weight=weight))
    for matrices, biases in ((firsts, group.first_bias), (downs, group.down_bias)):
        for matrix, bias in zip(matrices, biases, strict=True) if biases is not None else ():
            for module, rows in matrix.row_ranges():
                builder.add_float(f"{module}.bias", bias[rows])
    return Outcome(builder.records, (builder.content(),))


def _matrices(worker: Worker, layer: int, inputs: GroupInputs) -> tuple[list[Matrix], list[Matrix]]:
    experts, names = worker.plan.layers[layer].experts, worker.names(Weights(layer)).experts
    assert experts and names
    shapes = list(zip(names.projections, projection_shapes(experts), strict=True))
    firsts, downs = (
        [
            Matrix([(names.module(expert, name), rows) for name, (rows, _) in projections], tokens, expert)
            for expert, tokens in zip(inputs.ids, inputs.tokens, strict=True)
        ]
        for projections in (shapes[:-1], shapes[-1:])
    )
    return firsts, downs


def _calibration(worker: Worker, source: ExpertGroup, inputs: GroupInputs, scales: Tensor | None) -> OurStream | None:
    if worker.method.calibrates_on == "nothing":
        return None
    routed = rows_of_group(worker, inputs.rows)
    if inputs.pooled:
        unrouted = RoutedRows.join([lane.get() for lane in inputs.unrouted])
        return BothStreams(source, routed, scales, worker.shared.statistics(inputs.pooled), unrouted)
    return (SourceStream if worker.method.calibrates_on == "source" else OurStream)(source, routed, scales)


def _down_scales(
    worker: Worker,
    layer: int,
    treatment: Treatment,
    source: ExpertGroup,
    calibration: OurStream | None,
    downs: Sequence[Matrix],
) -> Tensor:
    experts, search = worker.plan.layers[layer].experts, METHODS[treatment.method].channel_scales
    if not (experts and experts.folds and search and isinstance(calibration, SourceStream | BothStreams)):
        return torch.ones_like(source.down[:, 0], dtype=torch.float32)
    scales = search(problem_of(worker, treatment, source.down.float(), calibration.unscaled_down), lambda s: s)
    scales[torch.tensor([gets_no_solver(worker, matrix) for matrix in downs])] = 1
    return scales
