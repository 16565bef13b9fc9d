"""ParoQuant's transform of a linear's input: channel scales, then rounds of rotations of pairs within each group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayquant.kernels.fast_path import Draws, FastPath

_CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class Rotation:
    pairs: Tensor
    """int16 [rounds, K]: for each round and group, a permutation of the group's channels. Neighbours form a pair."""
    angles: Tensor
    """[rounds, K / 2]"""
    scales: Tensor
    """[K]: what the inputs are multiplied by."""
    width: int
    """Of a group."""

    @classmethod
    def identity(cls, rounds: int, columns: int, width: int) -> "Rotation":
        pairs = (torch.arange(columns) % width).to(torch.int16).repeat(rounds, 1)
        return cls(pairs, torch.zeros(rounds, columns // 2).half(), torch.ones(columns).half(), width)

    @property
    def is_identity(self) -> bool:
        return not self.angles.any() and bool((self.scales == 1).all())

    def by_channel(self) -> tuple[Tensor, Tensor]:
        """[rounds, K] each: a channel's partner, and the angle by which it turns toward that."""
        channels = torch.arange(self.pairs.shape[1], device=self.pairs.device)
        members = self.pairs + channels // self.width * self.width
        places = members.argsort(-1)
        angles = self.angles.float()
        signed_angles = torch.stack([angles, -angles], -1).flatten(1)
        return members.gather(1, places ^ 1), signed_angles.gather(1, places)

    def turns(self) -> Tensor:
        """float32 [G, width, width]: the orthogonal matrix by which the rounds multiply each group of a row."""
        basis = torch.eye(self.width, device=self.pairs.device).repeat(1, len(self.scales) // self.width)
        return rotate(basis, None, *self.by_channel()).unflatten(1, (-1, self.width)).transpose(0, 1)

    def for_inputs(self) -> Tensor:
        """The blocks that inputs are multiplied by."""
        return self.scales.view(-1, self.width, 1) * self.turns()

    def for_weights(self) -> Tensor:
        """The blocks that weights are multiplied by, so that their products with the inputs stay the same."""
        return self.turns() / self.scales.view(-1, self.width, 1)

    def undone(self, weight: Tensor) -> Tensor:
        """The weights that give the same outputs from plain inputs."""
        return times_blocks(weight, self.for_inputs().mT)


def rotate(values: Tensor, scales: Tensor | None, partners: Tensor, angles: Tensor) -> Tensor:
    """[tokens, K] times `scales`, and then through the rounds that `Rotation.by_channel` gives, in float32."""
    turned = values.float() if scales is None else values.float() * scales
    for partner, cosine, sine in zip(partners, angles.cos(), angles.sin(), strict=True):
        turned = torch.addcmul(turned * cosine, turned.index_select(1, partner), sine)
    return turned.to(values.dtype)


def rotate_groups(values: Tensor, scales: Tensor, partners: Tensor, angles: Tensor, width: int) -> Tensor:
    """`rotate` for int32 partners within groups of `width` channels, which a GPU does in one pass."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (values, scales, angles)):
        return rotate(values, scales, partners, angles)
    return ROTATE_GROUPS.on(values.device, values.dtype, width)(values, scales, partners, angles, width)


def times_blocks(values: Tensor, blocks: Tensor) -> Tensor:
    """[..., K] times a block-diagonal matrix. In float64, since float32 products may be taken at 16-bit precision."""
    rows = values.reshape(-1, *blocks.shape[:2])
    chunks = rows.split(max(1, _CHUNK_VALUES // values.shape[-1]))
    products = [(chunk.double().transpose(0, 1) @ blocks.double()).transpose(0, 1).to(values.dtype) for chunk in chunks]
    return torch.cat(products).reshape(values.shape)


def _rotate_groups(values: Tensor, scales: Tensor, partners: Tensor, angles: Tensor, width: int) -> Tensor:
    return rotate(values, scales, partners, angles)


def _trials(draws: Draws, dtype: torch.dtype, width: int) -> Iterator[tuple[Any, ...]]:
    pairs = draws.normal(3, 2, width).argsort(-1).flatten(1)
    scales = 1 + draws.normal(2 * width) / 8
    partners, angles = Rotation(pairs, draws.normal(3, width), scales, width).by_channel()
    yield draws.normal(11, 2 * width).to(dtype), scales, partners.int(), angles, width


ROTATE_GROUPS = FastPath(_rotate_groups, "rotation:rotate_groups", _trials)
