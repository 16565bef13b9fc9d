"""A quantized checkpoint's tensors as floats, under the names and in the shapes of an unquantized one."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from rayquant.formats.checkpoint import spec_of
from rayquant.models.weights.stacking import stack_member, stack_on_disk
from rayquant.pipeline.output.weight_files import LazyTensor, as_bytes, copied
from rayquant.pipeline.planning.model_info import ModelInfo
from rayquant.pipeline.planning.stale_scales import stale_scales
from rayquant.storage.range_reader import RangeReader

_CPU = torch.device("cpu")


def decoded_tensor(model_info: ModelInfo, key: str, is_input_major: bool = False) -> LazyTensor:
    dtype = getattr(torch, model_info.dtype)
    shape = model_info.checkpoint.shape(key)

    def chunks() -> Iterator[object]:
        for index in range(shape[0]) if len(shape) > 2 else [None]:
            tensor = model_info.checkpoint.read(key, _CPU, dtype, index)
            yield as_bytes(tensor.T if is_input_major else tensor)

    return LazyTensor(spec_of(dtype, shape[::-1] if is_input_major else shape), chunks)


def dense_tensors(model_info: ModelInfo, reader: RangeReader) -> dict[str, LazyTensor]:
    input_major = {key for names in model_info.names.layers for key in names.input_major}
    stale = stale_scales(model_info)
    tensors = {}
    for key, weight in model_info.checkpoint.weights.items():
        if key in stale:
            continue
        if weight.encoding == "plain":
            tensors[key] = copied(key, weight.values, reader, is_checked=True)
        else:
            tensors[key] = decoded_tensor(model_info, key, key in input_major)
    for layer in range(len(model_info.layers)):
        _stack_experts(model_info, layer, tensors)
    return tensors


def _stack_experts(model_info: ModelInfo, layer: int, tensors: dict[str, LazyTensor]) -> None:
    """For the families whose experts transformers reads only stacked."""
    experts = model_info.layers[layer].experts
    names = model_info.names.layers[layer].experts
    dtype = getattr(torch, model_info.dtype)
    if not experts or not names or names.stacks or model_info.key_mapper.stock_loader_stacks(names):
        return
    module = model_info.key_mapper.meta_model.layers[layer].get_submodule(experts.module)

    def read(expert: int, place: int, leaf: str) -> Tensor:
        return model_info.checkpoint.read(f"{names.module(expert, names.projections[place])}.{leaf}", _CPU, dtype)

    def members(name: str) -> Iterator[object]:
        return (as_bytes(stack_member(module, name, partial(read, expert))) for expert in range(experts.count))

    for key in [key for key in tensors if key.startswith(f"{names.prefix}.")]:
        del tensors[key]
    for name, blank in module.state_dict().items():
        key = stack_on_disk(model_info.key_mapper, f"{names.prefix}.{name}")
        tensors[key] = LazyTensor(spec_of(dtype, blank.shape), partial(members, name))
