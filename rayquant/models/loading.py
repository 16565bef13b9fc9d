"""Reading one layer, some experts or the embedding from a checkpoint onto a device."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from rayquant.formats.checkpoint import Checkpoint
from rayquant.formats.tensor_files import Entry
from rayquant.models.experts import ExpertGroup
from rayquant.models.layer_run import Layer
from rayquant.models.skeleton import Skeleton, install
from rayquant.models.structure import ExpertNames, LayerNames, LayerStructure


class WeightReader:
    """Gives tensors the values that a stock loader would, in the dtype that the skeleton computes in."""

    def __init__(self, skeleton: Skeleton, model_dtype: torch.dtype) -> None:
        self.skeleton, self.model_dtype = skeleton, model_dtype

    def read(self, checkpoint: Checkpoint, key: str, index: int | None = None) -> Tensor:
        return checkpoint.read(key, self.skeleton.device, self.model_dtype, index).to(self.skeleton.dtype)

    def read_like(self, checkpoint: Checkpoint, key: str, blank: Tensor) -> Tensor:
        """For any tensor of a module: a family may keep some, such as routers, in float32."""
        entry = checkpoint.entries.get(key)
        exact = blank.dtype == torch.float32 and entry is not None and entry.dtype == "F32"
        return checkpoint.read(key, self.skeleton.device, torch.float32 if exact else self.model_dtype).to(blank.dtype)

    def experts(self, checkpoint: Checkpoint, names: ExpertNames, module: nn.Module, ids: Sequence[int]) -> ExpertGroup:
        if checkpoint.origin(f"{names.module(ids[0], names.projections[-1])}.weight") is None:
            return ExpertGroup.from_stacks(
                module, ids, lambda name: torch.stack([self.read(checkpoint, names.stacks[name], e) for e in ids])
            )

        def stack(projections: Sequence[str], leaf: str) -> Tensor:
            keys = [f"{names.module(expert, projection)}.{leaf}" for expert in ids for projection in projections]
            return torch.cat([self.read(checkpoint, key) for key in keys]).unflatten(0, (len(ids), -1))

        first, down = names.projections[:-1], names.projections[-1:]
        biases = (stack(first, "bias"), stack(down, "bias")) if module.has_bias else (None, None)
        return ExpertGroup(module, ids, stack(first, "weight"), stack(down, "weight"), *biases)

    def load_outer(self, checkpoint: Checkpoint, keys: dict[str, str]) -> None:
        """Load the small tensors outside the layers, which stay for the whole job."""
        large = (f"{self.skeleton.embedding_name}.", f"{self.skeleton.head_name}.")
        self._load(checkpoint, keys, [name for name in keys if not name.startswith(large)])

    @contextmanager
    def borrowed(self, checkpoint: Checkpoint, keys: dict[str, str], module_name: str) -> Iterator[None]:
        """Hold the embedding or the head for a while."""
        names = [name for name in keys if name.startswith(f"{module_name}.")]
        blanks = self._load(checkpoint, keys, names)
        try:
            yield
        finally:
            install(self.skeleton.model, blanks)

    def _load(self, checkpoint: Checkpoint, keys: dict[str, str], names: Iterable[str]) -> dict[str, Tensor]:
        model = self.skeleton.model
        blanks = {name: model.get_parameter_or_buffer(name) for name in names}
        install(model, {name: self.read_like(checkpoint, keys[name], blank) for name, blank in blanks.items()})
        return blanks


class LoadedLayer:
    """A layer that follows a checkpoint as more and more of its tensors are replaced."""

    def __init__(self, reader: WeightReader, index: int, structure: LayerStructure) -> None:
        self.reader, self.index = reader, index
        self.layer = Layer(reader.skeleton.blank_layer(index), structure)
        self._origins: dict[str, Entry | None] = {}

    def follow(self, checkpoint: Checkpoint, names: LayerNames) -> None:
        tensors = self.layer.module.state_dict()
        for name, key in names.keys.items():
            if self._origins.get(name) != (origin := checkpoint.origin(key)):
                install(self.layer.module, {name: self.reader.read_like(checkpoint, key, tensors[name])})
                self._origins[name] = origin
