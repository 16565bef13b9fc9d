"""A checkpoint as a transformers model whose linears and experts stay packed."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import Checkpoint
from rayquant.formats.registry import format_of
from rayquant.kernels.quantizers.quantized import LowRank
from rayquant.models.forward.experts import find_experts
from rayquant.models.hf.loader_checks import refuse_saving
from rayquant.models.hf.meta_model import MetaModel, install
from rayquant.models.hf.tables import keep_on_device
from rayquant.models.structure import Experts, LayerNames, LayerStructure
from rayquant.models.weights.key_mapping import KeyMapper
from rayquant.models.weights.loading import WeightReader
from rayquant.runtime.experts import install_experts
from rayquant.runtime.head import FloatHead
from rayquant.runtime.linear import PackedLinear
from rayquant.runtime.weights import FloatWeight, PackedWeight, integer_weight


def load_model(meta_model: MetaModel, checkpoint: Checkpoint, adapters: dict[str, LowRank]) -> Any:
    """Fills `meta_model`, a tensor at a time."""
    structures = [LayerStructure((), find_experts(layer), ()) for layer in meta_model.layers]
    names = KeyMapper(meta_model).match(checkpoint, structures, whole=True)
    loader = _Loader(meta_model, checkpoint, adapters)
    keep_on_device(meta_model.embedding)
    meta_model.make_tower_buffers()
    for index, (structure, layer_names) in enumerate(zip(structures, names.layers, strict=True)):
        layer = meta_model.blank_layer(index)
        loader.fill(layer, layer_names, index)
        if structure.experts:
            loader.fill_experts(layer.get_submodule(structure.experts.module), structure.experts, layer_names, index)
        meta_model.layers[index] = layer
    loader.fill(meta_model.model, LayerNames(names.non_layer, None, names.converted), None)
    if type(head := meta_model.model.get_output_embeddings()) is nn.Linear:
        head.__class__ = FloatHead
    if loader.unused:
        raise RayquantError(f"The adapter is for {next(iter(loader.unused))}, which is not a linear of this model.")
    refuse_saving(meta_model.model)
    return meta_model.model.eval()


class _Loader:
    def __init__(self, meta_model: MetaModel, checkpoint: Checkpoint, adapters: dict[str, LowRank]) -> None:
        self.meta_model = meta_model
        self.checkpoint = checkpoint
        self.unused = dict(adapters)
        self.reader = WeightReader(meta_model, meta_model.dtype)

    def fill(self, root: nn.Module, names: LayerNames, layer: int | None) -> None:
        linears = dict(self._packed_linears(root, names))
        parameters: dict[str, Any] = {}
        for name, key in names.keys.items():
            owner, _, leaf = name.rpartition(".")
            if owner in linears and leaf == "weight":
                continue
            if key in parameters and name not in names.converted:
                setattr(root.get_submodule(owner), leaf, parameters[key])  # tied
            else:
                install(root, {name: self.reader.tensor(self.checkpoint, names, name, layer)})
                parameters[key] = getattr(root.get_submodule(owner), leaf)
        if self.unused or linears:
            self._replace_linears(root, names, layer, linears)

    def _replace_linears(
        self, root: nn.Module, names: LayerNames, layer: int | None, linears: dict[str, PackedWeight]
    ) -> None:
        """A float linear's adapter is merged into its weight."""
        prefix = "" if layer is None else f"{self.meta_model.layers_name}.{layer}."
        for name, module in root.named_modules():
            key = names.keys.get(f"{name}.weight")
            if not (key and isinstance(module, nn.Linear)):
                continue
            shape = (module.out_features, module.in_features)
            adapter = self._adapter(key.removesuffix(".weight"), prefix + name, shape)
            if name in linears:
                root.set_submodule(name, self._linear(key, linears[name], module.bias, adapter))
            elif adapter:
                module.weight = nn.Parameter(module.weight + adapter.up @ adapter.down, requires_grad=False)

    def fill_experts(self, module: nn.Module, experts: Experts, layer_names: LayerNames, layer: int) -> None:
        names = layer_names.experts
        checkpoint = self.checkpoint
        assert names
        if names.stacks:
            stacks = LayerNames({f"{experts.module}.{name}": key for name, key in names.stacks.items()}, None)
            for name in names.stacks:
                stack = self.reader.tensor(checkpoint, stacks, f"{experts.module}.{name}", layer)
                install(module, {name: (stack.mT if name in names.transposed else stack).contiguous()})
            return

        def projection(name: str) -> nn.Module:
            key = f"{name}.weight"
            shape = checkpoint.shape(key)
            bias = self.reader.read(checkpoint, f"{name}.bias") if f"{name}.bias" in checkpoint.weights else None
            adapter = self._adapter(name, name, shape)
            if packed := self._packed(key):
                return self._linear(key, packed, bias, adapter)
            dense = nn.Linear(shape[1], shape[0], bias is not None, "meta")
            weight = self.reader.read(checkpoint, key)
            weight = weight + adapter.up @ adapter.down if adapter else weight
            install(dense, {"weight": weight} | ({} if bias is None else {"bias": bias}))
            return dense

        linears = [
            [projection(names.module(expert, name)) for name in names.projections] for expert in range(experts.count)
        ]
        install_experts(module, linears)

    def _packed_linears(self, root: nn.Module, names: LayerNames) -> Iterable[tuple[str, PackedWeight]]:
        for name, key in names.keys.items():
            owner, _, leaf = name.rpartition(".")
            is_linear = leaf == "weight" and type(root.get_submodule(owner)).forward is nn.Linear.forward
            if is_linear and name not in names.converted and (packed := self._packed(key)):
                yield owner, packed

    def _packed(self, key: str) -> PackedWeight | None:
        checkpoint = self.checkpoint
        device = self.meta_model.device
        weight = checkpoint.weights[key]
        if weight.encoding == "floats":
            return FloatWeight(checkpoint.read_scaled(key, device), weight.shape[1])
        if weight.encoding != "integers" or not (codec := format_of(checkpoint.quantization or {})):
            return None
        codes = checkpoint.read_packed(key.removesuffix(".weight"), device)
        return integer_weight(codes, codec.bits_of(weight.values.shape, codes.codes.shape[1]), self.meta_model.dtype)

    def _linear(
        self, key: str, packed: PackedWeight, bias: torch.Tensor | None, adapter: LowRank | None
    ) -> PackedLinear:
        rounding = self.checkpoint.input_rounding(key, self.meta_model.device)
        return PackedLinear(packed, self.meta_model.dtype, bias, adapter, rounding)

    def _adapter(self, on_disk: str, in_memory: str, shape: tuple[int, ...]) -> LowRank | None:
        adapter = self.unused.pop(on_disk, None) or self.unused.pop(in_memory, None)
        if adapter and (len(adapter.up), adapter.down.shape[1]) != tuple(shape):
            raise RayquantError(f"The adapter for {on_disk} does not have that linear's shape, {list(shape)}.")
        return adapter
