"""Tasks that take the statistics of a layer's sites, lane by lane, and add them up."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import linear

from rayquant.actors.messages import Lane, Outcome, RoutedCounts, Stored, Striped, Weights
from rayquant.actors.passes import Pass
from rayquant.actors.routing_tasks import ExpertInputs
from rayquant.actors.stream_tasks import finish
from rayquant.actors.worker import Worker
from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import is_finite
from rayquant.kernels.products import TreeSum, tree_sum
from rayquant.methods.statistics import Statistics
from rayquant.models.forward.partial import ShardRun
from rayquant.models.structure import Site

_LEAST_SCALE_TOKENS, _SCALE_TOKENS_PER_COLUMN, _LONGEST_STRIDE = 16384, 8, 15


def survey(worker: Worker, layer: int, sites: Mapping[Site, int], lane: Lane) -> Outcome[RoutedCounts]:
    """One pass through the source's layer: its outputs, and the statistics of these sites, each in so many stripes.

    A method that needs nothing else also gets the lane's inputs to the experts. For another the passes are kept.
    """
    weights = Weights(layer)
    is_all = worker.method.calibrates_on != "both"
    sums = [TreeSum[Statistics]() for _ in sites]
    expert_inputs = ExpertInputs(worker, layer) if is_all and worker.plan.solved_groups(layer) else None

    def observed() -> Iterator[Pass]:
        for one in worker.passes.of(weights, lane, last_use=is_all):
            for site, total in zip(sites, sums, strict=True):
                inputs = one.run.input_of(site.tap)
                total.add(
                    Statistics.with_magnitude(inputs) if is_all else _for_scales(inputs, worker.plan.execution.tokens)
                )
            if expert_inputs:
                expert_inputs.add(one.run)
            yield one

    passes = observed()
    if layer == len(worker.plan.layers) - 1:
        deque(passes, maxlen=0)  # nothing reads the last layer's outputs
    outputs = finish(worker, weights, passes)[0]
    payloads = chain([outputs], (stripe for count in sites.values() for stripe in sums.pop(0).total().stripes(count)))
    if not expert_inputs:
        return Outcome(RoutedCounts([], []), payloads)
    routing = expert_inputs.routing()
    return Outcome(routing.counts(), chain(payloads, [routing, expert_inputs.take_matrices()]))


def observe(
    worker: Worker,
    weights: Weights,
    site: Site,
    stripes: int,
    scales: Stored[Tensor] | None,
    lane: Lane,
    source: Lane | None,
) -> Outcome[None]:
    """The site's statistics behind the layer's solved parts, and with `source`, their drift from that stream's."""
    ours = worker.passes.of(weights, lane)
    if source is None:
        return Outcome(None, tree_sum(Statistics.of(one.run.input_of(site.tap)) for one in ours).stripes(stripes))
    pairs = zip(ours, worker.passes.of(Weights(weights.layer), source), strict=True)
    divisors = scales.get() if scales else None
    return Outcome(None, tree_sum(_paired(site, one.run, twin.run, divisors) for one, twin in pairs).stripes(stripes))


def add(worker: Worker, sums: Sequence[Stored[Statistics]]) -> Outcome[None]:
    return Outcome(None, (tree_sum(part.get() for part in sums),))


def checked(worker: Worker, stored: Striped[Statistics]) -> Statistics:
    """A site's statistics over all the lanes."""
    total = stored.get()
    if (seen := int(total.tokens)) != worker.plan.execution.tokens:
        raise RayquantError(f"{seen} of the {worker.plan.execution.tokens} calibration tokens arrived.")
    if not is_finite(total.energy):
        raise RayquantError("the inputs hold NaN or infinite values.")
    return total


def _for_scales(inputs: Tensor, all_tokens: int) -> Statistics:
    """Channel scales need only a sample of the tokens. An odd stride meets every position in rows of 2^k tokens."""
    stride = max(0, all_tokens // max(_LEAST_SCALE_TOKENS, _SCALE_TOKENS_PER_COLUMN * inputs.shape[1]) - 1) | 1
    sample = Statistics.with_magnitude(inputs[:: min(stride, _LONGEST_STRIDE)].contiguous())
    return replace(sample, tokens=torch.full_like(sample.tokens, len(inputs)))


def _paired(site: Site, ours: ShardRun, source: ShardRun, scales: Tensor | None) -> Statistics:
    inputs, source_inputs = ours.input_of(site.tap), source.input_of(site.tap)
    if not site.residual:
        return Statistics.of(inputs, source_inputs if scales is None else source_inputs / scales.to(inputs.dtype))
    lost = (source.input_of(site.residual.tap) - ours.input_of(site.residual.tap)) / site.residual.gain
    # The drift of the outputs has fewer rows than that of the inputs, and is all that a refit needs.
    drift = source_inputs - inputs if scales is None else source_inputs.addcmul(inputs, -scales.to(inputs.dtype))
    return Statistics.of(inputs, lost=lost.add_(linear(drift, source.layer.module.get_parameter(site.linears[0].key))))
