"""Finding folds by trying them: a fold is kept only if random scales leave the layer's output as it was."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rayquant.models.discovery.probe import Probe, agree, same_tensors, states_agree
from rayquant.models.folds import fold_input_group, tied, touched_keys
from rayquant.models.forward.experts import ExpertGroup
from rayquant.models.hf.config import Config, setting
from rayquant.models.structure import Experts, Fold, InputGroup

# Large enough to drive activations past the clamps that some families have, under which no fold is exact.
_AMPLIFICATION = 64.0


def find_fold(
    probe: Probe, input_group: InputGroup, earlier: InputGroup | None, experts: Experts | None, config: Config
) -> Fold | None:
    """`earlier` is the input group before this one in its block, whose linears may produce this one's input."""
    for fold in _candidates(probe, input_group, earlier, config):
        if _is_exact(probe, replace(input_group, fold=fold), experts):
            return fold
    return None


def expert_scales_fold(group: ExpertGroup) -> bool:
    """Whether an expert's up projection can undo scales on its down projection."""
    inputs = _AMPLIFICATION * (_random_scales(8, group.gate_up.shape[-1]) - 1)
    rescaled = group.rescaled(None, _random_scales(len(group.ids), group.down.shape[-1]))
    return agree(rescaled.outputs(0, inputs), group.outputs(0, inputs))


def _candidates(probe: Probe, input_group: InputGroup, earlier: InputGroup | None, config: Config) -> Iterator[Fold]:
    inputs = probe.visits[input_group.input_module].input
    assert inputs is not None
    columns = inputs.shape[1]
    for name, visit in probe.visits.items():
        weight = getattr(visit.module, "weight", None)
        is_norm = isinstance(weight, Tensor) and weight.ndim == 1 and isinstance(visit.output, Tensor)
        if (
            is_norm
            and torch.equal(visit.output.flatten(), inputs.flatten())
            and not _has_idle_matrix(probe, input_group)
        ):
            repeat = columns // len(visit.module.get_parameter("weight"))
            yield from (Fold(name, "norm", offset, repeat=repeat) for offset in (0.0, 1.0))
    heads = _count(config, "num_attention_heads") or 1
    kv_heads = _count(config, "num_key_value_heads") or heads
    for linear in reversed(earlier.linears if earlier else ()):
        rows = len(probe.layer.get_parameter(linear.key))
        if rows >= columns:
            yield from (Fold(linear.name, "rows", power=power) for power in (1.0, 0.5))
        if heads > kv_heads and columns % heads == 0 and rows * heads >= columns * kv_heads:
            yield Fold(linear.name, "rows", kv_heads=kv_heads, repeat=heads // kv_heads)
        if rows > columns and rows % heads == columns % heads == 0:
            yield Fold(linear.name, "rows", blocks=heads)


def _count(config: Config, name: str) -> int | None:
    value = setting(config, name)
    return value if isinstance(value, int) else None


def _has_idle_matrix(probe: Probe, input_group: InputGroup) -> bool:
    """Whether a matrix that might read the input group's input had no effect here, so that a wrong fold would pass."""
    inputs = probe.visits[input_group.input_module].input
    assert inputs is not None
    for key, tensor in probe.layer.named_parameters():
        fits = tensor.ndim == 2 and tensor.shape[1] == inputs.shape[1]
        if fits and not probe.is_multiplied(key) and same_tensors(probe.state({key: -tensor}), probe.state()):
            return True
    return False


def _is_exact(probe: Probe, input_group: InputGroup, experts: Experts | None) -> bool:
    fold = input_group.fold
    tensors = probe.layer.state_dict()
    inputs = probe.visits[input_group.input_module].input
    assert fold and inputs is not None
    scales = tied(fold, _random_scales(inputs.shape[1]))
    keys = [key for key in touched_keys(input_group) if key in tensors]

    def keeps_output(before: dict[str, Tensor]) -> bool:
        after = {key: fold_input_group(key, tensor, input_group, scales) for key, tensor in before.items()}
        if experts and input_group.feeds_experts:
            module: Any = probe.layer.get_submodule(experts.module)
            key = f"{experts.module}.{'gate_up_proj' if experts.gated else 'up_proj'}"
            after[key] = tensors[key] * (scales[:, None] if module.is_transposed else scales)
        return states_agree(probe.state(after), probe.state(before), probe.call.args[0])

    plain = {key: tensors[key] for key in keys}
    if not keeps_output(plain):
        return False
    amplifying = torch.full_like(scales, 1 / _AMPLIFICATION)
    produced = {key: fold_input_group(key, plain[key], input_group, amplifying) for key in fold.keys if key in plain}
    return fold.kind == "norm" or keeps_output(plain | produced)


def _random_scales(*shape: int) -> Tensor:
    return 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(0))
