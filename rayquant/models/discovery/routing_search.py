"""Finding how a family's own router is made to choose more experts."""

from dataclasses import replace

import torch

from rayquant.models.discovery.probe import Probe
from rayquant.models.forward.partial import Layer, ShardRun
from rayquant.models.structure import Experts, LayerStructure

_TOP_K_NAMES = ("top_k", "topk", "num_experts_per_tok", "moe_topk", "top_k_experts")


def with_routing(probe: Probe, experts: Experts) -> Experts:
    """Attributes are kept only if setting them adds an expert to each token's own, and changes nothing before."""
    owners = dict(probe.layer.named_modules())
    owners |= {f"{name}.config": vars(module)["config"] for name, module in owners.items() if "config" in vars(module)}
    paths = (
        f"{name}.{leaf}" for name, one in owners.items() for leaf in _TOP_K_NAMES if type(vars(one).get(leaf)) is int
    )
    widening = replace(experts, top_k_attributes=tuple(path.lstrip(".") for path in paths))
    run = ShardRun(Layer(probe.layer, LayerStructure((), widening, ())), [probe.call])
    own = run.expert_call()
    top_k = own.chosen.shape[1]
    try:
        wider = run.expert_call_with(top_k + 1)
    # There may be no expert to spare, or a router may have its top-k built into a shape.
    except (RuntimeError, IndexError):
        wider = own
    widens = wider.chosen.shape[1] > top_k and torch.equal(wider.hidden, own.hidden)
    keeps_own = widens and (own.chosen[:, :, None] == wider.chosen[:, None]).any(-1).all()
    return replace(widening if keeps_own else experts, top_k=top_k)
