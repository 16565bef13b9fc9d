"""Finding the outputs that are plainly added to the residual stream. Those can make up for what the stream has lost."""

from itertools import pairwise

import torch
from torch import Tensor

from rayquant.models.discovery.probe import Probe, agree
from rayquant.models.forward.patching import as_rows, forwards_replaced
from rayquant.models.structure import Experts, InputGroup, Residual


def find_residual(probe: Probe, input_group: InputGroup) -> Residual | None:
    if len(input_group.linears) != 1 or input_group.feeds_experts:
        return None
    added = as_rows(probe.visits[input_group.linears[0].name].output)
    order = list(probe.visits)
    # The stream can be seen where it enters one of the layer's own norms, and at the layer's output.
    children = (visit for visit in probe.visits.values() if "." not in visit.name)
    norms = [visit for visit in children if "norm" in type(visit.module).__name__.lower()]
    states = [*((visit.name, visit.input) for visit in norms), ("", as_rows(probe.output))]
    for (input_module, before), (_, after) in pairwise(states):
        if before is None or after is None or order.index(input_module) > order.index(input_group.input_module):
            continue
        gain = _gain(after - before, added) if before.shape == after.shape else None
        if gain:
            return Residual(input_module, gain)
    return None


def find_expert_gain(probe: Probe, experts: Experts) -> float | None:
    added = probe.visits[experts.module].output
    with forwards_replaced({probe.layer.get_submodule(experts.module): lambda *_, **__: torch.zeros_like(added)}):
        without = probe.run()
    return _gain(as_rows(probe.output - without), as_rows(added))


def _gain(change: Tensor, added: Tensor) -> float | None:
    if change.shape != added.shape:
        return None
    gain = float((change * added).sum() / added.square().sum())
    # To four digits, so that the plan does not depend on the rounding of this sum.
    return float(f"{gain:.4g}") if gain and agree(gain * added, change) else None
