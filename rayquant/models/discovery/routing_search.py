"""Finding how a family's own router is made to choose more experts."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from rayquant.models.discovery.probe import Probe
from rayquant.models.forward.partial import Layer, ShardRun
from rayquant.models.structure import Experts, LayerStructure

_TOP_K_NAMES = ("top_k", "topk", "num_experts_per_tok", "moe_topk", "top_k_experts")


def with_routing(probe: Probe, experts: Experts) -> Experts:
    """Attributes are kept only if setting them adds an expert to each token's own, and changes nothing before."""
    adjustable = replace(experts, top_k_attributes=tuple(_top_k_attributes(probe.layer)))
    run = ShardRun(Layer(probe.layer, LayerStructure((), adjustable, ())), [probe.call])
    own = run.expert_call()
    top_k = own.chosen.shape[1]
    try:
        wider = run.expert_call_with(top_k + 1)
    # There may be no expert to spare, or a router may have its top-k built into a shape.
    except (RuntimeError, IndexError):
        wider = own
    widens = wider.chosen.shape[1] > top_k and torch.equal(wider.hidden, own.hidden)
    keeps_own = widens and (own.chosen[:, :, None] == wider.chosen[:, None]).any(-1).all()
    return replace(adjustable if keeps_own else experts, top_k=top_k)


def _top_k_attributes(layer: nn.Module) -> Iterator[str]:
    """Dotted paths from the layer, through its modules and their configs."""
    modules = dict(layer.named_modules())
    configs = {f"{name}.config": vars(module)["config"] for name, module in modules.items() if "config" in vars(module)}
    for name, owner in (modules | configs).items():
        for attribute in _TOP_K_NAMES:
            if type(vars(owner).get(attribute)) is int:
                yield f"{name}.{attribute}".lstrip(".")
