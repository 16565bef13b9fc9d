"""Finding which of a layer's linears share an input, in what order they run, and where their scales can go."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rayquant.models.discovery.fold_search import expert_scales_fold, find_fold
from rayquant.models.discovery.key_search import with_softmax_role
from rayquant.models.discovery.probe import Probe, Visit, agree, same_tensors, same_values
from rayquant.models.discovery.residual_search import find_expert_gain, find_residual
from rayquant.models.discovery.routing_search import with_routing
from rayquant.models.folds import fits
from rayquant.models.forward.experts import ExpertGroup, find_experts
from rayquant.models.forward.layer_state import hidden_states
from rayquant.models.forward.patching import as_rows
from rayquant.models.structure import Experts, InputGroup, LayerStructure, Linear, Tail

# The smallest group. A narrower linear mixes a few streams, and has no size to save.
_LEAST_COLUMNS = 16


def structure_of(probe: Probe, full_size: nn.Module, config: Any, tokens: int) -> LayerStructure:
    """`probe` has the tiny layer, of this `config`, and has run it on so many `tokens`."""
    experts = find_experts(full_size)
    linears = [name for name, module in full_size.named_modules() if isinstance(module, nn.Linear)]
    linears = [name for name in linears if not _is_router(name, full_size, experts)]
    inputs_independent, outputs_independent = _independent_of_experts(probe, experts)
    quantized = {
        name
        for name in linears
        if name in inputs_independent
        and _is_plain(probe.visits.get(name), tokens)
        and full_size.get_parameter(f"{name}.weight").shape[1] >= _LEAST_COLUMNS
    }
    input_groups: list[InputGroup] = []
    for input_group in _input_groups_in_order(probe, quantized, full_size, experts):
        earlier = next((other for other in reversed(input_groups) if _share_a_block(other, input_group)), None)
        fold = find_fold(probe, input_group, earlier, experts, config)
        input_groups.append(
            replace(
                input_group,
                linears=tuple(with_softmax_role(probe, linear) for linear in input_group.linears),
                fold=fold
                if fold and fits(fold, input_group.columns, len(full_size.get_parameter(fold.keys[0])))
                else None,
                tail=_tail_of(probe, input_group),
                residual=find_residual(probe, input_group),
            )
        )
    reusable = tuple(
        name for name, visit in probe.visits.items() if name in outputs_independent and _is_reusable(visit, experts)
    )
    if experts:
        experts = replace(
            with_routing(probe, experts),
            folds=expert_scales_fold(all_experts(probe.layer, experts)),
            residual_gain=find_expert_gain(probe, experts),
        )
    skipped = (*(name for name in linears if name not in quantized), *other_stacks(full_size, experts))
    return LayerStructure(tuple(input_groups), experts, reusable, skipped)


def all_experts(layer: nn.Module, experts: Experts) -> ExpertGroup:
    module = layer.get_submodule(experts.module)
    return ExpertGroup.from_stacks(module, range(experts.count), module.get_parameter)


def other_stacks(layer: nn.Module, experts: Experts | None) -> list[str]:
    """Stacks of matrices outside the routed experts."""
    return [
        name
        for name, tensor in layer.named_parameters()
        if tensor.ndim == 3
        and min(tensor.shape) > 1
        and "conv" not in name
        and not (experts and name.startswith(f"{experts.module}."))
    ]


def _input_groups_in_order(
    probe: Probe, quantized: set[str], full_size: nn.Module, experts: Experts | None
) -> list[InputGroup]:
    """One for each input that a quantized linear or the experts read."""
    input_groups: dict[str, InputGroup] = {}
    for name, visit in probe.visits.items():
        if name in quantized or (experts and name == experts.module):
            readers = [other for other in probe.visits.values() if same_values(other.input, visit.input)]
            if readers[0].name not in input_groups:
                input_groups[readers[0].name] = _input_group_of(probe, readers, quantized, full_size, experts)
    return [input_groups[name] for name in probe.visits if name in input_groups]


def _is_reusable(visit: Visit, experts: Experts | None) -> bool:
    has_weights = next(visit.module.parameters(), None) is not None
    holds_experts = experts is not None and f"{experts.module}.".startswith(f"{visit.name}.")
    return visit.is_intact and has_weights and not holds_experts


def _is_router(name: str, layer: nn.Module, experts: Experts | None) -> bool:
    """A linear in the experts' block that scores them, or gates the shared expert."""
    if not experts or re.search(r"shared_(experts?|mlp)\.", name):
        return False
    block = experts.module.rpartition(".")[0]
    in_block = name.startswith(f"{block}.") if block else "router" in name
    return in_block and len(layer.get_parameter(f"{name}.weight")) in (1, experts.count)


def _is_plain(visit: Visit | None, tokens: int) -> bool:
    """Whether a linear sees each token once. Some subclasses multiply differently, for example block by block."""
    if visit is None or visit.input is None or len(visit.input) != tokens or not isinstance(visit.output, Tensor):
        return False
    module: Any = visit.module
    if type(module).forward is nn.Linear.forward:
        return True
    has_its_shape = (visit.output.shape[-1], visit.input.shape[1]) == module.weight.shape
    return has_its_shape and agree(as_rows(visit.output), nn.functional.linear(visit.input, module.weight, module.bias))


def _independent_of_experts(probe: Probe, experts: Experts | None) -> tuple[set[str], set[str]]:
    """The modules whose input, and those whose output, does not depend on the routed experts. Those are solved last."""
    if not experts:
        return set(probe.visits), set(probe.visits)
    silent = torch.zeros_like(probe.visits[experts.module].output)
    without = probe.trace({probe.layer.get_submodule(experts.module): lambda *_, **__: silent})
    same_input = {name for name, visit in without.items() if same_values(visit.input, probe.visits[name].input)}
    same_output = {name for name, visit in without.items() if same_tensors(visit.output, probe.visits[name].output)}
    return same_input, same_output


def _input_group_of(
    probe: Probe, readers: list[Visit], quantized: set[str], full_size: nn.Module, experts: Experts | None
) -> InputGroup:
    names = [reader.name for reader in readers]
    linears = tuple(Linear(n, *full_size.get_parameter(f"{n}.weight").shape) for n in names if n in quantized)
    routers = tuple(key for key in probe.matrices_reading(readers[0].input) if key.rpartition(".")[0] not in quantized)
    feeds_experts = bool(experts and experts.module in names)
    columns = experts.hidden if experts and feeds_experts else linears[0].columns
    return InputGroup(names[0], columns, linears, routers, feeds_experts)


def _share_a_block(earlier: InputGroup, input_group: InputGroup) -> bool:
    blocks = {linear.name.rpartition(".")[0] for linear in input_group.linears}
    return any(linear.name.rpartition(".")[0] in blocks for linear in earlier.linears)


def _tail_of(probe: Probe, input_group: InputGroup) -> Tail | None:
    parent = probe.visits.get(input_group.input_module.rpartition(".")[0])
    if parent is None or [linear.name for linear in input_group.linears] != [input_group.input_module]:
        return None
    linear = probe.visits[input_group.input_module]
    returned = parent.returned
    if hidden_states(returned) is not linear.returned:
        return None
    # The block must not have written into it.
    if not torch.equal(linear.output, hidden_states(parent.output)):
        return None
    if returned is linear.returned:
        return Tail(parent.name, 0)
    if type(returned) is tuple and all(rest is None for rest in returned[1:]):
        return Tail(parent.name, len(returned))
    return None
