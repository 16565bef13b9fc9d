"""Finding how a family's own router is made to choose more experts."""

from dataclasses import replace

from rayquant.models.layer_run import Layer, ShardRun
from rayquant.models.probe import Probe
from rayquant.models.structure import Experts, LayerStructure

_TOP_K_NAMES = ("top_k", "topk", "num_experts_per_tok", "moe_topk")


def with_routing(probe: Probe, experts: Experts) -> Experts:
    """Attributes are kept only if setting them adds an expert to each token's own."""
    attributes = tuple(
        f"{name}.{leaf}".lstrip(".")
        for name, module in probe.layer.named_modules()
        for leaf in _TOP_K_NAMES
        if type(vars(module).get(leaf)) is int
    )
    widening = replace(experts, top_k_attributes=attributes)
    run = ShardRun(Layer(probe.layer, LayerStructure((), widening, ())), [probe.call])
    own = run.expert_call().chosen
    top_k = own.shape[1]
    try:
        wider = run.expert_call_with(top_k + 1).chosen
    # There may be no expert to spare, or a router may have its top-k built into a shape.
    except (RuntimeError, IndexError):
        wider = own
    widens = wider.shape[1] > top_k and bool((own[:, :, None] == wider[:, None]).any(-1).all())
    return replace(widening if widens else experts, top_k=top_k)
