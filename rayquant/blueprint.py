"""Everything that is decided before a weight is read. Nothing in a `Plan` depends on the number of actors."""

import math
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any, Literal

from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.models.structure import LayerStructure, Linear, ModelNames, Site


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
class Node:
    name: str
    actors: int
    memory_bytes: int
    """Beside the object store."""
    store_bytes: int


@dataclass(frozen=True)
class SpillDisk:
    folder: str
    holds_store: bool
    """Whether the object store itself is on disk, for lack of shared memory."""


@dataclass(frozen=True)
class Cluster:
    hardware: Hardware
    threads: int
    nodes: tuple[Node, ...]
    """Those with actors."""
    spill: SpillDisk | None = None
    """Known only for a private Ray."""

    @property
    def workers(self) -> int:
        return sum(node.actors for node in self.nodes)


@dataclass(frozen=True)
class Treatment:
    """How one linear, or a layer's routed experts, are rounded."""

    method: str
    scheme: Scheme
    clip: bool = True
    weight_term: bool = True
    trains: bool = False
    """Whether scales and codes are then trained against the source's outputs."""


@dataclass(frozen=True)
class Recipe:
    method: str
    """The job's, which decides the streams that calibration carries."""
    format: str
    damping: float
    min_expert_tokens: int
    max_expert_tokens: int
    rounding: bool
    seed: int
    treatments: tuple[dict[str, Treatment], ...]
    """For each layer, by the name of a linear or of the experts' module. What is absent is not quantized."""
    ends: dict[str, Scheme]
    """By the name of the embedding's or the head's weight, if that is rounded."""
    starved_experts: Literal["round", "float", "fail"] = "round"
    calibration_top_k: int | None = None
    """How many experts are calibrated on each token, if not just those that the model chooses."""
    adapter_rank: int = 0

    @property
    def trains(self) -> bool:
        return self.rounding and any(one.trains for layer in self.treatments for one in layer.values())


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
    """How many tokens' passes an actor has room to keep between tasks."""
    lane_tokens: int = 0
    """How many tokens it has room to take past the experts together."""
    tile_weights: int = 0
    """How many weights of a dense matrix one task rounds."""

    @property
    def shared_rows_bytes(self) -> int:
        """Room for the experts' inputs on a GPU. A CPU reads them in the object store just as fast."""
        return 0 if self.hardware.device == "cpu" else self.memory_budget // 3

    @property
    def tokens(self) -> int:
        """That statistics are taken over."""
        return sum(shard.tokens for shard in self.shards[: len(self.shards) - self.holds_out])


@dataclass(frozen=True)
class Tile:
    """Rows of a site's linears that one task rounds as one matrix."""

    treatment: Treatment
    spans: tuple[tuple[Linear, range], ...]

    @property
    def rows(self) -> int:
        return sum(len(rows) for _, rows in self.spans)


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

    def expert_treatment(self, layer: int) -> Treatment | None:
        experts = self.layers[layer].experts
        return self.recipe.treatments[layer].get(experts.module) if experts and self.recipe else None

    def solved_groups(self, layer: int) -> list[range]:
        return self.expert_groups(layer) if self.expert_treatment(layer) else []

    def tiles(self, layer: int, site: Site) -> list[Tile]:
        """Each tile factorises the Gram matrix again, so none has fewer rows than a quarter of its columns."""
        assert self.recipe
        treatments, tiles = self.recipe.treatments[layer], []
        for treatment, members in groupby(site.linears, key=lambda linear: treatments[linear.name]):
            linears = list(members)
            *starts, rows = accumulate((linear.rows for linear in linears), initial=0)
            count = max(1, min(math.ceil(rows * site.columns / self.execution.tile_weights), 4 * rows // site.columns))
            bounds = [rows * tile // count for tile in range(count + 1)]
            # Plain rounding gains nothing by stacking, and all the rows of a linear share an adapter or a rotation.
            if treatment.method == "rtn" or (count > 1 and (self.recipe.adapter_rank or treatment.scheme.rotations)):
                bounds = [*starts, rows]
            for low, high in pairwise(bounds):
                spans = (
                    (linear, range(max(0, low - start), min(linear.rows, high - start)))
                    for linear, start in zip(linears, starts, strict=True)
                )
                tiles.append(Tile(treatment, tuple(span for span in spans if span[1])))
        return tiles
