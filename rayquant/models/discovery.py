"""Finding which linears share an input, in what order they run, and where their scales can go."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rayquant.errors import RayquantError, first_line
from rayquant.models.experts import ExpertGroup, expert_sums, find_experts
from rayquant.models.fold_search import expert_scales_fold, find_fold
from rayquant.models.layer_run import Layer, ShardRun
from rayquant.models.miniature import Miniature, shrunken_configs, signature
from rayquant.models.patching import hidden_states
from rayquant.models.probe import Probe, Visit, agree, same_values
from rayquant.models.residual_search import find_expert_gain, find_residual
from rayquant.models.skeleton import Skeleton
from rayquant.models.structure import Experts, LayerStructure, Linear, Site, Tail


@torch.no_grad()
def discover(skeleton: Skeleton) -> list[LayerStructure]:
    """Each layer's structure. Refuses a family that cannot be run a layer at a time."""
    family = skeleton.model.config.model_type
    for layer in skeleton.layers:
        _check_experts_are_known(layer, family)
    for config in shrunken_configs(skeleton.model.config):
        try:
            return _discover_on(Miniature(config), skeleton)
        # A family's own code can raise anything when it meets a config or a stand-in that it did not expect.
        except Exception as error:
            reason = first_line(error)
    raise RayquantError(f"The architecture {family} is not supported: on a small copy of it, {reason}.")


def _check_experts_are_known(layer: nn.Module, family: str) -> None:
    experts = find_experts(layer)
    for name, tensor in layer.named_parameters():
        owner = layer.get_submodule(name.rpartition(".")[0])
        stacked = tensor.ndim == 3 and min(tensor.shape) > 1 and not isinstance(owner, nn.Conv1d)
        known = experts and name.startswith(f"{experts.module}.")
        if not known and (stacked or re.search(r"(^|\.)experts\.", name)):
            raise RayquantError(
                f"The architecture {family} is not supported: {name} holds experts that do not have "
                "transformers' common experts interface."
            )


def _discover_on(miniature: Miniature, skeleton: Skeleton) -> list[LayerStructure]:
    small, structures = miniature.skeleton, []
    known: dict[object, LayerStructure] = {}
    for index, (layer, full_size) in enumerate(zip(small.layers, skeleton.layers, strict=True)):
        call = small.call(index, miniature.ids, miniature.stream[index])
        if (kind := signature(full_size)) not in known:
            known[kind] = _structure_of(Probe(layer, call), full_size, small.text_config)
        copies = hidden_states(miniature.stream[index]).numel() // (
            miniature.ids.numel() * small.text_config.hidden_size
        )
        structures.append(replace(known[kind], hidden=max(1, copies) * skeleton.text_config.hidden_size))
        streamed = _run_in_instalments(ShardRun(Layer(layer, known[kind]), [call]))
        if not agree(streamed, hidden_states(miniature.stream[index + 1])):
            raise RayquantError(f"layer {index} gives another result when it runs alone")
    if not agree(small.logits(miniature.ids, miniature.stream[-1]), miniature.logits):
        raise RayquantError("the logits do not follow from the last layer's output")
    if not any(structure.sites for structure in structures):
        raise RayquantError("no torch.nn.Linear was found to quantize")
    return structures


def _run_in_instalments(run: ShardRun) -> Tensor:
    """The layer's output, reached as calibration reaches it."""
    module, structure = run.layer
    for site in structure.sites:
        run.input_of(site.tap)
    total = (
        expert_sums([run.expert_call()], [_all_experts(module, structure.experts)])[0] if structure.experts else None
    )
    return hidden_states(run.outputs(total)[0])


def _all_experts(layer: nn.Module, experts: Experts) -> ExpertGroup:
    module = layer.get_submodule(experts.module)
    return ExpertGroup.from_stacks(module, range(experts.count), module.get_parameter)


def _structure_of(probe: Probe, full_size: nn.Module, config: Any) -> LayerStructure:
    experts = find_experts(full_size)
    linears = [name for name, module in full_size.named_modules() if isinstance(module, nn.Linear)]
    linears = [name for name in linears if not _is_router(name, full_size, experts)]
    observable = _observable(probe, experts) & {name for name in linears if _is_plain(probe.visits.get(name))}
    sites: list[Site] = []
    for name, visit in probe.visits.items():
        if name in observable or (experts and name == experts.module):
            readers = [other for other in probe.visits.values() if same_values(other.input, visit.input)]
            if all(site.tap != readers[0].name for site in sites):
                sites.append(_site_of(readers, observable, full_size, experts))
    order = list(probe.visits)
    sites.sort(key=lambda site: order.index(site.tap))
    for index, site in enumerate(sites):
        earlier = next((other for other in reversed(sites[:index]) if _share_a_block(other, site)), None)
        sites[index] = replace(
            site,
            fold=find_fold(probe, site, earlier, experts, config),
            tail=_tail_of(probe, site),
            residual=find_residual(probe, site),
        )
    reusable = [
        name
        for name, visit in probe.visits.items()
        if any(True for _ in visit.module.parameters())
        and not (experts and f"{experts.module}.".startswith(f"{name}."))
    ]
    if experts:
        experts = replace(
            experts,
            top_k=ShardRun(Layer(probe.layer, LayerStructure((), experts, ())), [probe.call])
            .expert_call()
            .chosen.shape[1],
            folds=expert_scales_fold(_all_experts(probe.layer, experts)),
            residual_gain=find_expert_gain(probe, experts),
        )
    skipped = tuple(name for name in linears if name not in observable)
    return LayerStructure(tuple(sites), experts, tuple(reusable), skipped)


def _is_router(name: str, layer: nn.Module, experts: Experts | None) -> bool:
    """A linear in the experts' block that scores them, or gates the shared expert."""
    if not experts or re.search(r"shared_(experts?|mlp)\.", name):
        return False
    block = experts.module.rpartition(".")[0]
    in_block = name.startswith(f"{block}.") if block else "router" in name
    return in_block and len(layer.get_parameter(f"{name}.weight")) in (1, experts.count)


def _is_plain(visit: Visit | None) -> bool:
    """Some families subclass `nn.Linear` and multiply differently, for example block by block."""
    if visit is None or visit.input is None or type(visit.module).forward is not nn.Linear.forward:
        return False
    return isinstance(visit.output, Tensor)


def _observable(probe: Probe, experts: Experts | None) -> set[str]:
    """The modules whose input does not depend on the routed experts, which are solved last."""
    if not experts:
        return set(probe.visits)
    silent = torch.zeros_like(probe.visits[experts.module].output)
    without = probe.trace({probe.layer.get_submodule(experts.module): lambda *_, **__: silent})
    return {name for name, visit in without.items() if same_values(visit.input, probe.visits[name].input)}


def _site_of(readers: list[Visit], quantized: set[str], full_size: nn.Module, experts: Experts | None) -> Site:
    linears, routers, feeds_experts = [], [], False
    for reader in readers:
        module = full_size.get_submodule(reader.name)
        if reader.name in quantized:
            linears.append(Linear(reader.name, *module.get_parameter("weight").shape))
        elif experts and reader.name == experts.module:
            feeds_experts = True
        elif reader.input is not None:
            routers += [
                f"{reader.name}.{leaf}"
                for leaf, tensor in reader.module.named_parameters(recurse=False)
                if tensor.ndim == 2 and tensor.shape[1] == reader.input.shape[1]
            ]
    columns = experts.hidden if experts and feeds_experts else linears[0].columns
    return Site(readers[0].name, columns, tuple(linears), tuple(routers), feeds_experts)


def _share_a_block(earlier: Site, site: Site) -> bool:
    blocks = {linear.name.rpartition(".")[0] for linear in site.linears}
    return any(linear.name.rpartition(".")[0] in blocks for linear in earlier.linears)


def _tail_of(probe: Probe, site: Site) -> Tail | None:
    parent = probe.visits.get(site.tap.rpartition(".")[0])
    if parent is None or [linear.name for linear in site.linears] != [site.tap]:
        return None
    own, returned = probe.visits[site.tap].output, parent.output
    if returned is own:
        return Tail(parent.name, 0)
    if type(returned) is tuple and returned[0] is own and all(rest is None for rest in returned[1:]):
        return Tail(parent.name, len(returned))
    return None
