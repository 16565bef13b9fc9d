"""One layer's algorithm in each calibration mode. Each function returns as soon as the next layer may begin."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from rayquant.methods.recipe import CalibrationMode
from rayquant.pipeline.activations import Activations
from rayquant.pipeline.expert_steps import ExpertSteps
from rayquant.pipeline.layer_steps import LayerSteps
from rayquant.tasks.observe import ObserveSource, SampleSource
from rayquant.tasks.part_files import WrittenPart


class LayerOutcome(NamedTuple):
    parts: Awaitable[list[WrittenPart]]
    outputs: Activations


async def data_free(layer: LayerSteps, experts: ExpertSteps, inputs: Activations) -> LayerOutcome:
    solving = [*map(layer.solve, layer.solved_input_groups), experts.solve()]
    return LayerOutcome(layer.start(layer.side_by_side(solving)), inputs)


async def source_inputs(layer: LayerSteps, experts: ExpertSteps, inputs: Activations) -> LayerOutcome:
    """Nothing depends on any rounding, so the next layer begins at once."""
    input_groups = [input_group for input_group in layer.input_groups if input_group.linears or input_group.fold]
    cache_sample = layer.cache_sample(inputs.source)
    observed, source_outputs = layer.observe_source(ObserveSource, input_groups, inputs.take_source())

    async def solve() -> list[WrittenPart]:
        statistics = await layer.add_up_input_groups(observed)
        await layer.choose_scales(statistics)
        dense = [layer.solve(input_group, statistics[input_group]) for input_group in layer.solved_input_groups]
        solving = [layer.fold_scales(), *dense, experts.solve(await experts.routed_in(observed))]
        layer.parts += await layer.side_by_side(solving)
        return layer.parts + await layer.scale_cache(cache_sample)

    return LayerOutcome(layer.start(solve()), Activations(source=source_outputs))


async def sequential(layer: LayerSteps, experts: ExpertSteps, inputs: Activations) -> LayerOutcome:
    """Each input group is observed behind those before it, as they are stored. The routed experts come last."""
    for input_group in layer.solved_input_groups:
        layer.parts += await layer.solve(input_group, await layer.observe(input_group, inputs))
    layer.parts += await layer.scale_cache(layer.cache_sample(inputs.quantized))
    layer.parts += await experts.solve(await experts.route(inputs))
    return LayerOutcome(layer.finished(), Activations(quantized=layer.forward(inputs)))


async def paired(layer: LayerSteps, experts: ExpertSteps, inputs: Activations) -> LayerOutcome:
    """As `sequential`, but with channel scales first, and with each input group's drift from the source."""
    observed, source_outputs = layer.observe_source(SampleSource, layer.scaled_input_groups, inputs.source)
    await layer.choose_scales(await layer.add_up_input_groups(observed))
    del observed  # and with it the sampled Hessians
    layer.parts += await layer.fold_scales()
    expert_input_statistics = None
    for input_group in layer.input_groups:
        statistics = await layer.observe(input_group, inputs)
        layer.parts += await layer.side_by_side(
            [layer.solve(input_group, statistics), layer.refit_routers(input_group, statistics)]
        )
        if input_group.feeds_experts:
            expert_input_statistics = statistics
    layer.parts += await layer.train(inputs)
    layer.parts += await layer.scale_cache(layer.cache_sample(inputs.quantized))
    layer.parts += await experts.solve(await experts.route(inputs), expert_input_statistics)
    return LayerOutcome(layer.finished(), Activations(source_outputs, layer.forward(inputs)))


SCHEDULES: dict[CalibrationMode, Callable[[LayerSteps, ExpertSteps, Activations], Awaitable[LayerOutcome]]] = {
    CalibrationMode.DATA_FREE: data_free,
    CalibrationMode.SOURCE_INPUTS: source_inputs,
    CalibrationMode.SEQUENTIAL: sequential,
    CalibrationMode.PAIRED: paired,
}
