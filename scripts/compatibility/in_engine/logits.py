"""How far a model's logits are from the wanted ones."""

import torch
from torch import Tensor, nn


@torch.no_grad()
def logit_error(model: nn.Module, wanted: dict) -> float:
    logits = _centred(wanted["logits"])
    return float((_centred(model(wanted["ids"]).logits) - logits).norm() / logits.norm())


def _centred(logits: Tensor) -> Tensor:
    """An offset that all of a token's logits share changes nothing, and would hide what does."""
    return logits.float() - logits.float().mean(-1, keepdim=True)
