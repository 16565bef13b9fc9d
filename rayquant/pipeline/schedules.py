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
    solving = [*map(layer.solve, layer.solved_sites), experts.solve()]
    return LayerOutcome(layer.start(layer.side_by_side(solving)), inputs)


async def source_inputs(layer: LayerSteps, experts: ExpertSteps, inputs: Activations) -> LayerOutcome:
    """Nothing depends on any rounding, so the next layer begins at once."""
    sites = [site for site in layer.sites if site.linears or site.fold]
    observed, source_outputs = layer.observe_source(ObserveSource, sites, inputs.take_source())

    async def solve() -> list[WrittenPart]:
        statistics = await layer.add_up_sites(observed)
        await layer.choose_scales(statistics)
        dense = [layer.solve(site, statistics[site]) for site in layer.solved_sites]
        return await layer.side_by_side([layer.fold_scales(), *dense, experts.solve(await experts.routed_in(observed))])

    return LayerOutcome(layer.start(solve()), Activations(source=source_outputs))


async def sequential(layer: LayerSteps, experts: ExpertSteps, inputs: Activations) -> LayerOutcome:
    """Each site is observed behind those before it, as they are stored. The routed experts come last."""
    for site in layer.solved_sites:
        layer.parts += await layer.solve(site, await layer.observe(site, inputs))
    layer.parts += await experts.solve(await experts.route(inputs))
    return LayerOutcome(layer.finished(), Activations(quantized=layer.forward(inputs)))


async def paired(layer: LayerSteps, experts: ExpertSteps, inputs: Activations) -> LayerOutcome:
    """As `sequential`, but with channel scales first, and with each site's drift from the source."""
    observed, source_outputs = layer.observe_source(SampleSource, layer.scaled_sites, inputs.source)
    await layer.choose_scales(await layer.add_up_sites(observed))
    del observed  # and with it the sampled Hessians
    layer.parts += await layer.fold_scales()
    expert_input_statistics = None
    for site in layer.sites:
        statistics = await layer.observe(site, inputs)
        layer.parts += await layer.side_by_side([layer.solve(site, statistics), layer.refit_routers(site, statistics)])
        if site.feeds_experts:
            expert_input_statistics = statistics
    layer.parts += await layer.train(inputs)
    layer.parts += await experts.solve(await experts.route(inputs), expert_input_statistics)
    return LayerOutcome(layer.finished(), Activations(source_outputs, layer.forward(inputs)))


SCHEDULES: dict[CalibrationMode, Callable[[LayerSteps, ExpertSteps, Activations], Awaitable[LayerOutcome]]] = {
    CalibrationMode.DATA_FREE: data_free,
    CalibrationMode.SOURCE_INPUTS: source_inputs,
    CalibrationMode.SEQUENTIAL: sequential,
    CalibrationMode.PAIRED: paired,
}
