"""Reading float weights from a checkpoint, however they are stored, one tensor at a time."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rayquant.errors import RayquantError
from rayquant.formats import adapter
from rayquant.formats.codecs import scaled_floats
from rayquant.formats.containers.safetensors import DTYPES, Entry, Padding, Spec, encode_header
from rayquant.formats.encodings import Quantization, Weight, weights_of
from rayquant.formats.registry import format_of
from rayquant.kernels.quantizers.quantized import LowRank, Quantized
from rayquant.kernels.transfer import wait_for


def read_bytes(entry: Entry) -> Tensor:
    # Read, not mapped: mapped pages would count as this process's memory until the whole model had.
    raw = torch.empty(entry.nbytes, dtype=torch.uint8)
    entry.folder.read_into(entry.file, entry.offset, raw.numpy())
    return raw


@dataclass(frozen=True)
class Checkpoint:
    """Tensors by their names on disk. A packed linear appears as its float `weight`."""

    weights: Mapping[str, Weight]
    quantization: Quantization | None = None
    fetch: Callable[[Entry], Tensor] = read_bytes
    """Gives bytes that it may keep, so what is read must not be changed in place."""
    base: "Checkpoint | None" = None

    @classmethod
    def of(cls, entries: Mapping[str, Entry], quantization: Quantization | None) -> "Checkpoint":
        return cls(weights_of(entries, quantization), quantization)

    def padded(self, paddings: Mapping[str, Padding]) -> "Checkpoint":
        return replace(
            self, weights={**self.weights, **{key: self.weights[key].padded(p) for key, p in paddings.items()}}
        )

    def overlaid(self, entries: Mapping[str, Entry], quantization: Quantization | None) -> "Checkpoint":
        weights = ChainMap(weights_of(entries, quantization), self.weights)  # type: ignore[arg-type]
        return replace(self, weights=weights, quantization=quantization, base=self)

    def shape(self, key: str) -> tuple[int, ...]:
        """Also where the headers do not tell a packed linear's width."""
        weight = self.weights[key]
        if weight.encoding != "integers" or weight.shape[-1]:
            return weight.shape
        return tuple(self.read_packed(key.removesuffix(".weight"), torch.device("cpu"), codes=False).codes.shape)

    def stored(self, key: str, index: int | None = None) -> list[Entry]:
        """What `read` will fetch."""
        return list(self._weight(key, index).pieces.values())

    def read(self, key: str, device: torch.device, dtype: torch.dtype, index: int | None = None) -> Tensor:
        """The tensor, or its `index`-th slice. Floats are given in `dtype`, and are finite."""
        return self.read_all([(key, index)], device, dtype)[0]

    def read_all(
        self, parts: Sequence[tuple[str, int | None]], device: torch.device, dtype: torch.dtype
    ) -> list[Tensor]:
        """`read` for several keys and indices, which waits for the device only once."""
        tensors = [self._decoded(key, device, dtype, index) for key, index in parts]
        broken = first_not_finite(tensors)
        if broken is not None:
            key, _ = parts[broken]
            raise RayquantError(f"The tensor {key} holds NaN or infinite values.")
        return tensors

    def _decoded(self, key: str, device: torch.device, dtype: torch.dtype, index: int | None) -> Tensor:
        weight = self._weight(key, index)
        if weight.encoding == "integers":
            tensor = self.read_packed(key.removesuffix(".weight"), device).dequantize(dtype)
        elif weight.encoding == "plain":
            tensor = self._tensors(weight.pieces, device)["values"]
        else:
            tensor = scaled_floats.decode(**self._tensors(weight.pieces, device), block=weight.block, dtype=dtype)
            tensor = tensor.mT if weight.encoding == "mxfp4-stack" else tensor
        tensor = _with_zeros(tensor, weight.padding) if weight.padding else tensor
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def pieces(self, key: str, device: torch.device) -> dict[str, Tensor]:
        """The tensors that make up a weight, as they are stored."""
        return self._tensors(self.weights[key].pieces, device)

    def read_packed(self, module: str, device: torch.device, codes: bool = True) -> Quantized:
        """Without `codes`, only the scales and zero points are read, and the codes are a shape."""
        weight = self.weights[key := f"{module}.weight"]
        if self.base and self.base.weights.get(key) is weight:
            return self.base.read_packed(module, device, codes)
        if weight.encoding == "floats":
            return scaled_floats.as_quantized(**self._tensors(weight.pieces, device), block=weight.block)
        layout = format_of(self.quantization or {})
        assert self.quantization and layout
        pieces = weight.pieces
        tensors = self._tensors({name: pieces[name] for name in pieces if codes or name != layout.CODES}, device)
        if not codes:
            tensors[layout.CODES] = torch.empty(weight.values.shape, dtype=torch_dtype(weight.values), device="meta")
        try:
            packed = layout.decode(tensors, self.quantization)
        except KeyError as error:
            raise RayquantError(f"{module} cannot be decoded: {error.args[0]} is missing.") from None
        except RayquantError as error:
            raise RayquantError(f"{module} cannot be decoded: {error}") from None
        if adapter.DOWN not in tensors:
            return packed
        correction = LowRank(tensors[adapter.DOWN], tensors[adapter.UP])
        if (len(correction.up), correction.down.shape[1]) != packed.codes.shape:
            raise RayquantError(f"The adapter for {module} does not have its shape, {list(packed.codes.shape)}.")
        return replace(packed, correction=correction)

    def rounds_inputs(self, key: str) -> bool:
        """Whether the kernel for this weight takes int8 activations."""
        weight, config = self.weights.get(key), self.quantization
        if self.base and self.base.weights.get(key) is weight:
            return self.base.rounds_inputs(key)
        layout = format_of(config) if config and weight and weight.encoding == "integers" else None
        return bool(layout and config and layout.rounds_inputs(key.removesuffix(".weight"), config))

    def _weight(self, key: str, index: int | None) -> Weight:
        return self.weights[key] if index is None else self.weights[key].slice(index)

    def _tensors(self, pieces: Mapping[str, Entry], device: torch.device) -> dict[str, Tensor]:
        def tensor(name: str, entry: Entry) -> Tensor:
            # A shape stays on the host, where reading it does not wait for the device.
            raw = self.fetch(entry) if name == "weight_shape" else self.fetch(entry).to(device, non_blocking=True)
            return raw.view(torch_dtype(entry)).view(entry.shape)

        return {name: tensor(name, entry) for name, entry in pieces.items()}


def torch_dtype(entry: Entry) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[entry.dtype][0])
    return dtype


def spec_of(dtype: torch.dtype, shape: Sequence[int]) -> Spec:
    return Spec(next(name for name, (own, _) in DTYPES.items() if getattr(torch, own) == dtype), tuple(shape))


def file_content(tensors: Mapping[str, Tensor]) -> Tensor:
    """The bytes of a safetensors file, on the host. Each tensor is copied once, and a GPU is waited for once."""
    # Wider elements first, so that every tensor is aligned.
    ordered = dict(sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])))
    header = bytearray(encode_header({key: spec_of(one.dtype, one.shape) for key, one in ordered.items()}))
    pieces = [torch.frombuffer(header, dtype=torch.uint8), *ordered.values()]
    sizes = [piece.nbytes for piece in pieces]
    content = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=not all(piece.is_cpu for piece in pieces))
    for piece, place in zip(pieces, content.split(sizes), strict=True):
        place.view(piece.dtype).view(piece.shape).copy_(piece.detach(), non_blocking=True)
    wait_for(piece.device for piece in pieces)
    return content


def _with_zeros(tensor: Tensor, padding: Padding) -> Tensor:
    blocks = tensor.movedim(padding.axis, -1).unflatten(-1, (padding.blocks, -1))
    wider = torch.nn.functional.pad(blocks, (0, padding.size // padding.blocks - blocks.shape[-1]))
    return wider.flatten(-2).movedim(-1, padding.axis).contiguous()


def first_not_finite(tensors: Sequence[Tensor]) -> int | None:
    """With one wait for the device, and no mask: a tensor's extremes are finite only if every value is."""
    checked = [index for index, tensor in enumerate(tensors) if tensor.is_floating_point() and tensor.numel()]
    if not checked:
        return None
    extremes = torch.stack([extreme for index in checked for extreme in tensors[index].aminmax()]).view(-1, 2)
    pairs = zip(checked, extremes.tolist(), strict=True)
    return next((index for index, pair in pairs if not all(map(math.isfinite, pair))), None)
