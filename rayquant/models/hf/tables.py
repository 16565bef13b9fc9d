"""Huge lookup tables stay on the CPU: a batch reads only a few of their rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")
# 2 GiB in 16 bits, which the token embeddings of all but the very widest models stay under.
HUGE_VALUES = 1 << 30
_STAYS = "stays_on_device"


def device_for(module: nn.Module, device: torch.device) -> torch.device:
    """Where the module's own tensors go, in a model that computes on `device`."""
    is_huge = isinstance(module, nn.Embedding) and module.weight.numel() > HUGE_VALUES
    return CPU if is_huge and not getattr(module, _STAYS, False) else device


def keep_on_device(table: nn.Module) -> None:
    """For the token embedding of a whole model, whose device transformers takes for the model's."""
    for module in table.modules():
        setattr(module, _STAYS, True)


def bridge_tables(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        if device_for(module, device) != device:
            module.register_forward_pre_hook(_ids_to_cpu)
            module.register_forward_hook(partial(_rows_to, device))


def _ids_to_cpu(table: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    if getattr(table, _STAYS, False):
        return arguments
    return tuple(value.to(CPU) if isinstance(value, Tensor) else value for value in arguments)


def _rows_to(device: torch.device, table: nn.Module, arguments: Any, rows: Tensor) -> Tensor:
    return rows.to(device)
