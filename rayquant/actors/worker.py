"""What an actor holds for its tasks: the plan, a skeleton, and the way to every weight."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from rayquant.actors import device as devices
from rayquant.actors.messages import Assignment, Weights
from rayquant.actors.passes import Passes
from rayquant.actors.reading import Reader
from rayquant.actors.shared_inputs import SharedInputs
from rayquant.blueprint import Recipe
from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import Checkpoint
from rayquant.formats.containers.safetensors import Entry, Part, read_header
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.problem import Method
from rayquant.methods.registry import method_of
from rayquant.methods.rtn import round_plainly
from rayquant.models.forward.experts import ExpertGroup
from rayquant.models.hf.config import load_config
from rayquant.models.hf.meta_model import Skeleton, install
from rayquant.models.structure import LayerNames
from rayquant.models.weights.loading import LoadedLayer, WeightReader, expert_entries

# The source's layer and its packed form, for the layer in hand and the one that the check rows are still in.
_CACHED_LAYERS = 4
_CACHED_HEADERS, _HEADER_THREADS = 1024, 16
_ROUNDED_ROWS = 4096


class Worker:
    def __init__(self, assignment: Assignment, device: torch.device) -> None:
        self.plan, self.work, self.device = assignment.plan, assignment.work, device
        self._models = assignment.source, assignment.candidate or assignment.source
        self.source_folder = assignment.source.folder
        for folder, name in ((self.source_folder, "config.json"), (self.work, assignment.witness)):
            if not folder.has(name):
                raise RayquantError(f"it cannot see {folder}, which all nodes must share.")
        layer_bytes = sum(entry.nbytes for entry in assignment.source.entries.values()) // len(self.plan.layers)
        is_remote = bool(self.source_folder.service or self.work.service)
        self.reader = Reader(assignment.name, _CACHED_LAYERS * layer_bytes, device.type == "cuda", is_remote)
        self.source, *candidate = (
            replace(Checkpoint.of(model.entries, model.quantization).padded(model.paddings), fetch=self.reader.fetch)
            for model in self._models[: 1 + bool(assignment.candidate)]
        )
        self._ours = candidate[0] if candidate else self.source
        self._overlay = lru_cache(4)(self._overlaid)
        self._header = lru_cache(_CACHED_HEADERS)(partial(read_header, self.work))
        self.model_dtype: torch.dtype = getattr(torch, self.plan.model_dtype)
        self.trusted = assignment.trusted
        self.config = load_config(self.source_folder, assignment.config, self.trusted)
        reads_embedding = any(layer.reads_embedding for layer in self.plan.layers)
        self.skeleton = Skeleton(
            self.config, getattr(torch, self.plan.execution.compute_dtype), device, reads_embedding
        )
        devices.allow_fast_products(self.skeleton.dtype)
        self.weight_reader = WeightReader(self.skeleton, self.model_dtype)
        self._held_outer: dict[str, Tensor] = {}
        embedding = () if reads_embedding else (self.skeleton.embedding_name,)
        self._held_outer = self.outer_tensors(self.skeleton.head_name, *embedding)[0]
        install(self.skeleton.model, self._held_outer)
        self.passes, self._epoch = Passes(self), 0
        self.shared = SharedInputs(self.plan.execution.shared_rows_bytes)
        self._upcoming: tuple[int, range] | None = None

    @property
    def recipe(self) -> Recipe:
        assert self.plan.recipe, "an evaluation has no recipe"
        return self.plan.recipe

    @property
    def method(self) -> Method:
        return method_of(self.recipe)

    def begin_task(self, epoch: int, upcoming: tuple[int, range] | None) -> None:
        torch.set_grad_enabled(False)
        if epoch != self._epoch:
            self.passes, self._epoch = Passes(self), epoch
            self.shared.use_for(None)
        self._upcoming = upcoming

    def checkpoint(self, weights: Weights) -> Checkpoint:
        return self.source if weights.parts is None else self._overlay(weights.parts)

    def names(self, weights: Weights) -> LayerNames:
        return self._models[weights.parts is not None].names.layers[weights.layer]

    def outer_tensors(self, *without: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The source's and our model's tensors outside the layers, but for those of the modules `without`."""
        skipped = tuple(f"{module}." for module in without)

        def is_wanted(name: str) -> bool:
            return not name.startswith(skipped)

        held = {name: tensor for name, tensor in self._held_outer.items() if is_wanted(name)}
        source = held | self.weight_reader.outer(
            self.source, self._models[0].names, lambda n: is_wanted(n) and n not in held
        )
        if self._ours is self.source:
            ends = self.plan.recipe.ends if self.plan.recipe else {}
            return source, source | {name: self._rounded(source[name], ends[name]) for name in ends.keys() & source}
        return source, self.weight_reader.outer(self._ours, self._models[1].names, is_wanted)

    def source_tensor(self, layer: int, name: str) -> Tensor:
        return self.weight_reader.tensor(self.source, self.names(Weights(layer)), name, layer)

    def read_layers_ahead(self, layer: int) -> None:
        """The source's tensors, but for the experts, of this layer and the next. Every task on them shares one read."""
        for index in range(layer, min(layer + 2, len(self.plan.layers))):
            keys = self.names(Weights(index)).keys.values()
            self.reader.expect(("layer", index % 2), [entry for key in keys for entry in self.source.stored(key)])

    def load(self, weights: Weights, into: LoadedLayer | None = None) -> tuple[LoadedLayer, bool]:
        """Also whether a tensor was replaced that passes under way may have gone beyond."""
        loaded = into or LoadedLayer(self.weight_reader, weights.layer, self.plan.layers[weights.layer])
        return loaded, loaded.follow(self.checkpoint(weights), self.names(weights), self.source)

    def expert_groups(self, weights: Weights, groups: Sequence[range] | None = None) -> Iterator[ExpertGroup]:
        """The layer's experts a group at a time. The next group is read while this one is in use."""
        experts, names = self.plan.layers[weights.layer].experts, self.names(weights).experts
        assert experts and names
        checkpoint, module = self.checkpoint(weights), self.skeleton.layers[weights.layer].get_submodule(experts.module)
        groups = groups or self.plan.expert_groups(weights.layer)
        self.reader.expect("experts", expert_entries(checkpoint, names, groups[0]))
        for ids, following in zip(groups, [*groups[1:], None], strict=True):
            group = self.weight_reader.experts(checkpoint, names, module, ids)
            self.reader.expect("experts", expert_entries(checkpoint, names, following) if following else self._next())
            yield group

    def write(self, stem: str, content: Tensor) -> Part:
        """`content` is a `file_content`."""
        return Part.write(self.work, stem, content.numpy().data)

    def _rounded(self, weight: Tensor, scheme: Scheme) -> Tensor:
        """The embedding or the head as it will be stored. Plain rounding is quick, and always gives the same."""
        rows = (round_plainly(part, scheme).dequantize(self.model_dtype) for part in weight.split(_ROUNDED_ROWS))
        return torch.cat([part.to(weight.dtype) for part in rows])

    def _next(self) -> list[Entry]:
        """What the next task will read, if the driver has said."""
        names = self.names(Weights(self._upcoming[0])).experts if self._upcoming else None
        return expert_entries(self.source, names, self._upcoming[1]) if names and self._upcoming else []

    def _overlaid(self, parts: tuple[Part, ...]) -> Checkpoint:
        with ThreadPoolExecutor(_HEADER_THREADS) as threads:
            headers = list(threads.map(self._header, (part.file for part in parts)))
        written = {key: entry for header in headers for key, entry in header.items()}
        return self._ours.overlaid(written, self.plan.quantization_config)
