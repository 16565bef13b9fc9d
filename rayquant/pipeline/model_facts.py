"""What the config and the headers say about a model."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, partial

import torch

from rayquant.calibration.rows import Vocabulary
from rayquant.errors import RayquantError
from rayquant.formats.checkpoint import Checkpoint
from rayquant.formats.tensor_files import DTYPES
from rayquant.models.config import context_length, load_config, load_tokenizer, vocabulary_size
from rayquant.models.discovery import discover
from rayquant.models.naming import Namer, projection_shapes
from rayquant.models.skeleton import Skeleton
from rayquant.models.structure import LayerStructure, ModelNames
from rayquant.pipeline.source import Source

_FLOAT_DTYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class ModelFacts:
    dtype: str
    layers: tuple[LayerStructure, ...]
    names: ModelNames
    namer: Namer

    @classmethod
    def of(cls, source: Source) -> "ModelFacts":
        if source.quantization:
            method = source.quantization.get("quant_method")
            raise RayquantError(f"{source.folder} is already quantized ({method}); give its float checkpoint.")
        config = load_config(source.folder, source.config)
        dtype = _dtype(source, str(config.dtype).removeprefix("torch."))
        skeleton = Skeleton(config, getattr(torch, dtype), torch.device("cpu"))
        layers, namer = discover(skeleton), Namer(skeleton)
        return cls(dtype, tuple(layers), namer.match(Checkpoint(source.entries), layers), namer)

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """Rows and columns of every linear to quantize, by its name in the output."""
        shapes: dict[str, tuple[int, int]] = {}
        for layer, names in zip(self.layers, self.names.layers, strict=True):
            shapes |= {names.module(linear): (linear.rows, linear.columns) for linear in layer.linears}
            if layer.experts and names.experts:
                for expert in range(layer.experts.count):
                    modules = (names.experts.module(expert, projection) for projection in names.experts.projections)
                    shapes |= dict(zip(modules, projection_shapes(layer.experts), strict=True))
        return shapes

    def replaced_keys(self) -> set[str]:
        """The source's tensors that quantized linears take the place of."""
        stacks = {key for names in self.names.layers if names.experts for key in names.experts.stacks.values()}
        return stacks | {f"{module}.weight" for module in self.linear_shapes()}


def vocabulary_of(source: Source) -> Vocabulary:
    """The tokenizer is loaded only if there is text to encode."""
    config, tokenizer = load_config(source.folder, source.config), cache(partial(load_tokenizer, source.folder))

    def encode(text: str, special_tokens: bool) -> list[int]:
        ids: list[int] = tokenizer()(text, add_special_tokens=special_tokens, verbose=False).input_ids
        return ids

    return Vocabulary(vocabulary_size(config), context_length(config), encode)


def _dtype(source: Source, declared: str) -> str:
    """As a stock loader decides it: the config's, or else the weights' own."""
    stored = Counter(DTYPES[entry.dtype][0] for entry in source.entries.values() if len(entry.shape) > 1)
    for dtype in (declared, *(name for name, _ in stored.most_common())):
        if dtype in _FLOAT_DTYPES:
            return dtype
    raise RayquantError(f"{source.folder} holds no bfloat16, float16 or float32 weights.")
