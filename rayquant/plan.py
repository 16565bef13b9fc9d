"""Everything that is decided before a weight is read. Nothing in it depends on the number of actors."""

from dataclasses import dataclass
from typing import Any, Literal

from rayquant.kernels.scheme import Scheme
from rayquant.models.structure import LayerStructure, ModelNames


@dataclass(frozen=True)
class Hardware:
    """What an actor reports about itself."""

    device: Literal["cpu", "cuda"]
    processor: str
    native_bf16: bool
    memory_bytes: int | None
    """Of a GPU."""
    versions: dict[str, str]


@dataclass(frozen=True)
class Recipe:
    method: str
    format: str
    scheme: Scheme
    damping: float
    min_expert_tokens: int
    max_expert_tokens: int
    rounding: bool
    seed: int


@dataclass(frozen=True)
class Shard:
    """The unit that sums over tokens are taken in. A batch lists rows of one length, so nothing is padded."""

    batches: tuple[tuple[int, ...], ...]
    tokens: int


@dataclass(frozen=True)
class Execution:
    """Whatever, beside the recipe, shapes a floating-point sum."""

    hardware: Hardware
    threads: int
    memory_budget: int
    compute_dtype: str
    shards: tuple[Shard, ...]
    holds_out: bool
    """Whether the last shard enters no statistic, and judges the training instead."""
    experts_per_group: int
    resident_tokens: int
    """How many tokens' intermediate activations an actor has room for."""

    @property
    def tokens(self) -> int:
        """That statistics are taken over."""
        return sum(shard.tokens for shard in self.shards[: len(self.shards) - self.holds_out])


@dataclass(frozen=True)
class Plan:
    recipe: Recipe | None
    """None for an evaluation."""
    execution: Execution
    model_dtype: str
    layers: tuple[LayerStructure, ...]
    names: ModelNames
    quantization_config: dict[str, Any] | None

    def expert_groups(self, layer: int) -> list[range]:
        experts, size = self.layers[layer].experts, self.execution.experts_per_group
        count = experts.count if experts else 0
        return [range(start, min(start + size, count)) for start in range(0, count, size)]
