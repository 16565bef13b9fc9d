"""Finding which linears share an input, in what order they run, and where their scales can go."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rayquant.errors import RayquantError, first_line
from rayquant.models.discovery.fold_search import expert_scales_fold, find_fold
from rayquant.models.discovery.key_search import with_softmax_role
from rayquant.models.discovery.probe import Probe, Visit, agree, same_tensors, same_values, states_agree
from rayquant.models.discovery.residual_search import find_expert_gain, find_residual
from rayquant.models.discovery.routing_search import with_routing
from rayquant.models.discovery.shrinking import shrunken_configs
from rayquant.models.discovery.tiny_model import Miniature, signature
from rayquant.models.folds import fits
from rayquant.models.forward.experts import ExpertGroup, expert_sums, find_experts
from rayquant.models.forward.layer_state import Call, Sharing, by_token, hidden_states, outline_of, returned_in
from rayquant.models.forward.partial import Layer, ShardRun
from rayquant.models.forward.patching import as_rows
from rayquant.models.hf.meta_model import Skeleton
from rayquant.models.structure import Experts, LayerStructure, Linear, Site, Tail

# The smallest group. A narrower linear mixes a few streams, and has no size to save.
_LEAST_COLUMNS = 16


@torch.no_grad()
def discover(skeleton: Skeleton) -> list[LayerStructure]:
    """Each layer's structure. Refuses a family that cannot be run a layer at a time."""
    refusal = f"The architecture {skeleton.model.config.model_type} is not supported"
    try:
        _check_layers_are_separate(skeleton)
        for layer in skeleton.layers:
            _check_experts_are_known(layer, skeleton.text_config)
    except RayquantError as error:
        raise RayquantError(f"{refusal}: {error}.") from None
    reasons: list[Exception] = []
    for config in shrunken_configs(skeleton.model.config):
        try:
            return _discover_on(Miniature(config), skeleton)
        # A family's own code can raise anything when it meets a config or a stand-in that it did not expect.
        except Exception as error:
            reasons.append(error)
    reason = next((error for error in reasons if isinstance(error, RayquantError)), reasons[-1])
    words = first_line(reason) if isinstance(reason, RayquantError) else f"its code fails ({first_line(reason)})"
    raise RayquantError(f"{refusal}: on a small copy of it, {words}.") from reason


def _check_layers_are_separate(skeleton: Skeleton) -> None:
    for name in skeleton.model.all_tied_weights_keys:
        if name.startswith(f"{skeleton.layers_name}."):
            raise RayquantError("its layers share weights")


def _check_experts_are_known(layer: nn.Module, config: Any) -> None:
    experts = find_experts(layer)
    stacks = _other_stacks(layer, experts) if any("expert" in name for name in config.to_dict()) else []
    for name, _ in layer.named_parameters():
        known = experts and name.startswith(f"{experts.module}.")
        if not known and (name in stacks or re.search(r"(^|\.)experts\.", name)):
            raise RayquantError(f"{name} holds experts that do not have transformers' common experts interface")


def _other_stacks(layer: nn.Module, experts: Experts | None) -> list[str]:
    """Stacks of matrices outside the routed experts."""
    return [
        name
        for name, tensor in layer.named_parameters()
        if tensor.ndim == 3
        and min(tensor.shape) > 1
        and "conv" not in name
        and not (experts and name.startswith(f"{experts.module}."))
    ]


def _discover_on(miniature: Miniature, skeleton: Skeleton) -> list[LayerStructure]:
    small, ids, structures = miniature.skeleton, miniature.ids, []
    known: dict[object, LayerStructure] = {}
    state: Any = small.embed(ids)
    for index, (layer, full_size) in enumerate(zip(small.layers, skeleton.layers, strict=True)):
        call, reads_embedding = _call_of(small, index, ids, state)
        if (kind := signature(full_size)) not in known:
            probe = Probe(layer, small.call(index, ids, state))
            known[kind] = _structure_of(probe, full_size, small.text_config, ids.numel())
        copies = by_token(hidden_states(state), ids).shape[1] // small.text_config.hidden_size
        hidden = max(1, copies) * skeleton.text_config.hidden_size
        structures.append(replace(known[kind], hidden=hidden, reads_embedding=reads_embedding))
        before, wanted = call.args[0].clone(), miniature.returned[index]
        state = _run_in_instalments(ShardRun(Layer(layer, known[kind]), [call]))
        outline_of(state)
        if not torch.equal(before, call.args[0]):
            raise RayquantError(f"layer {index} overwrites its input")
        if not states_agree(returned_in(state), wanted, torch.zeros_like(before)):
            raise RayquantError(f"layer {index} gives another result when it runs alone")
        # On from the ordinary pass, so that rounding errors do not add up and tip a router.
        state = state._replace(returned=wanted) if isinstance(state, Sharing) else wanted
    small.reads_embedding = any(structure.reads_embedding for structure in structures)
    span = slice(1, None), slice(2, 7)
    if not agree(small.logits(ids, state, span), miniature.logits[span]):
        raise RayquantError("the logits do not follow from the last layer's output")
    if not any(structure.sites for structure in structures):
        raise RayquantError("no linear was found to quantize")
    return structures


def _call_of(small: Skeleton, index: int, ids: Tensor, state: Any) -> tuple[Call, bool]:
    """Also whether the arguments would be others without the embedding's weights."""
    small.reads_embedding = False
    without = small.call(index, ids, state)
    small.reads_embedding = True
    call = small.call(index, ids, state)
    return call, not same_tensors(call, without)


def _run_in_instalments(run: ShardRun) -> Any:
    """The state behind the layer, reached as calibration reaches it."""
    module, structure = run.layer
    for site in structure.sites:
        run.input_of(site.tap)
    total = (
        expert_sums([run.expert_call()], [_all_experts(module, structure.experts)])[0] if structure.experts else None
    )
    run.outputs()
    return run.outputs(total)[0]


def _all_experts(layer: nn.Module, experts: Experts) -> ExpertGroup:
    module = layer.get_submodule(experts.module)
    return ExpertGroup.from_stacks(module, range(experts.count), module.get_parameter)


def _structure_of(probe: Probe, full_size: nn.Module, config: Any, tokens: int) -> LayerStructure:
    experts = find_experts(full_size)
    linears = [name for name, module in full_size.named_modules() if isinstance(module, nn.Linear)]
    linears = [name for name in linears if not _is_router(name, full_size, experts)]
    ahead, settled = _independent_of_experts(probe, experts)
    observable = ahead & {name for name in linears if _is_plain(probe.visits.get(name), tokens)}
    observable -= {name for name in linears if full_size.get_parameter(f"{name}.weight").shape[1] < _LEAST_COLUMNS}
    sites: list[Site] = []
    for name, visit in probe.visits.items():
        if name in observable or (experts and name == experts.module):
            readers = [other for other in probe.visits.values() if same_values(other.input, visit.input)]
            if all(site.tap != readers[0].name for site in sites):
                sites.append(_site_of(probe, readers, observable, full_size, experts))
    order = list(probe.visits)
    sites.sort(key=lambda site: order.index(site.tap))
    for index, site in enumerate(sites):
        earlier = next((other for other in reversed(sites[:index]) if _share_a_block(other, site)), None)
        fold = find_fold(probe, site, earlier, experts, config)
        sites[index] = replace(
            site,
            linears=tuple(with_softmax_role(probe, linear) for linear in site.linears),
            fold=fold if fold and fits(fold, site.columns, len(full_size.get_parameter(fold.keys[0]))) else None,
            tail=_tail_of(probe, site),
            residual=find_residual(probe, site),
        )
    reusable = [
        name
        for name, visit in probe.visits.items()
        if name in settled
        and visit.is_intact
        and any(True for _ in visit.module.parameters())
        and not (experts and f"{experts.module}.".startswith(f"{name}."))
    ]
    if experts:
        experts = replace(
            with_routing(probe, experts),
            folds=expert_scales_fold(_all_experts(probe.layer, experts)),
            residual_gain=find_expert_gain(probe, experts),
        )
    skipped = (*(name for name in linears if name not in observable), *_other_stacks(full_size, experts))
    return LayerStructure(tuple(sites), experts, tuple(reusable), skipped)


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
    return (
        {name for name, visit in without.items() if same_values(visit.input, probe.visits[name].input)},
        {name for name, visit in without.items() if same_tensors(visit.output, probe.visits[name].output)},
    )


def _site_of(
    probe: Probe, readers: list[Visit], quantized: set[str], full_size: nn.Module, experts: Experts | None
) -> Site:
    names = [reader.name for reader in readers]
    linears = tuple(Linear(n, *full_size.get_parameter(f"{n}.weight").shape) for n in names if n in quantized)
    routers = tuple(key for key in probe.matrices_reading(readers[0].input) if key.rpartition(".")[0] not in quantized)
    feeds_experts = bool(experts and experts.module in names)
    columns = experts.hidden if experts and feeds_experts else linears[0].columns
    return Site(names[0], columns, linears, routers, feeds_experts)


def _share_a_block(earlier: Site, site: Site) -> bool:
    blocks = {linear.name.rpartition(".")[0] for linear in site.linears}
    return any(linear.name.rpartition(".")[0] in blocks for linear in earlier.linears)


def _tail_of(probe: Probe, site: Site) -> Tail | None:
    parent = probe.visits.get(site.tap.rpartition(".")[0])
    if parent is None or [linear.name for linear in site.linears] != [site.tap]:
        return None
    own, returned = probe.visits[site.tap].returned, parent.returned
    # The block must not have written into it.
    if hidden_states(returned) is not own or not torch.equal(
        probe.visits[site.tap].output, hidden_states(parent.output)
    ):
        return None
    if returned is own:
        return Tail(parent.name, 0)
    if type(returned) is tuple and all(rest is None for rest in returned[1:]):
        return Tail(parent.name, len(returned))
    return None
