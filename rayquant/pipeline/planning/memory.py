"""How much memory and disk a plan needs, by counting the tensors that are alive at each step's peak."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rayquant.actors.check_tasks import POSITIONS
from rayquant.actors.routing_tasks import PRIOR_TOKENS
from rayquant.blueprint import Node, Plan
from rayquant.methods.registry import method_of
from rayquant.models.structure import Experts, LayerStructure, Site
from rayquant.pipeline.planning.partition import LANE_VALUES, cut_lanes

# Python, torch, transformers and Ray in an actor's process; on a GPU, the CUDA context and libraries' workspaces.
_BASE_BYTES = {"cpu": 550 << 20, "cuda": 1 << 30}
# Freed blocks that the allocator cannot reuse.
_FRAGMENTATION, _RETAINED_BYTES = 1.15, 2 << 30
# Float32 copies of its Gram matrix and of its weights that a solve holds at once.
_SOLVER_COPIES = {"rtn": (0, 4), "awq": (2, 4), "gptq": (3, 6), "refined": (3, 7), "tuned": (3, 12)}
_SOLVER_COPIES |= {"qqq": _SOLVER_COPIES["refined"], "paroquant": (5, 9)}
_STORE_SHARE_OF_ROWS = 0.7


@dataclass(frozen=True)
class Footprint:
    actor_bytes: int
    """At its peak: a GPU's memory, or a CPU actor's own."""
    store_bytes: int
    """Over the whole cluster. What does not fit spills to disk."""
    save_bytes: int
    """One save of the activations."""

    @classmethod
    def of(
        cls, plan: Plan, nodes: Sequence[Node], workers: int, outer_weights: int, sampled_weights: int, score_bytes: int
    ) -> "Footprint":
        """`outer_weights` are those of the embedding or the head, and `sampled_weights` of a model that samples.

        `score_bytes` is what attention takes for a batch, beside its inputs and outputs.
        """
        kinds = {(layer, tuple(plan.solved_groups(index))): index for index, layer in enumerate(plan.layers)}
        layers = [_Layer(plan, index, workers) for index in kinds.values()]
        value = layers[0].value
        in_layers = max(layer.actor_bytes(score_bytes) for layer in layers)
        # The head comes last, with a few rows of logits, when the allocator still holds the layers' smaller blocks.
        logits = 3 * 4 * POSITIONS[plan.execution.hardware.device] * outer_weights / layers[0].hidden
        at_the_end = min(in_layers, _RETAINED_BYTES) + value * outer_weights + logits
        peak = max(in_layers, at_the_end, 2 * value * sampled_weights)
        return cls(
            actor_bytes=int(_BASE_BYTES[plan.execution.hardware.device] + _FRAGMENTATION * peak),
            store_bytes=int(max(layer.store_bytes(nodes) for layer in layers)),
            save_bytes=max(layer.stream_bytes() for layer in layers),
        )


def gathers_rows_ahead(plan: Plan, layer: int, nodes: Sequence[Node]) -> bool:
    """Whether each expert group gets a copy of its rows, instead of reading the lanes. The result is the same."""
    return _Layer(plan, layer, max(1, sum(node.actors for node in nodes))).gathers_rows_ahead(nodes)


class _Layer:
    def __init__(self, plan: Plan, index: int, workers: int) -> None:
        assert plan.recipe
        self.plan, self.index, self.recipe, self.execution = plan, index, plan.recipe, plan.execution
        self.structure: LayerStructure = plan.layers[index]
        self.value: int = getattr(torch, plan.execution.compute_dtype).itemsize
        self.method = method_of(plan.recipe)
        self.streams = {"nothing": 0, "both": 2}.get(self.method.calibrates_on, 1)
        self.tokens, self.lanes = (
            sum(shard.tokens for shard in self.execution.shards),
            cut_lanes(plan.execution, workers),
        )
        self.lane_tokens = max((sum(self.execution.shards[n].tokens for n in lane) for lane in self.lanes), default=0)
        self.own_tokens = self.lane_tokens * math.ceil(len(self.lanes) / workers)
        self.hidden, self.workers = self.structure.hidden, workers

    def stream_bytes(self) -> int:
        return self.streams * self.tokens * self.hidden * self.value

    def actor_bytes(self, score_bytes: int) -> float:
        structure, value, execution = self.structure, self.value, self.execution
        dense = value * sum(linear.rows * linear.columns for linear in structure.linears)
        kept = 0 if self.method.is_pipelined else min(self.own_tokens, execution.resident_tokens)
        held = 2 * dense + self.streams * value * (kept * structure.kept_values + self.lane_tokens * self.hidden)
        steps = [self._observing() + score_bytes, *map(self._solving, structure.sites)]
        if experts := structure.experts:
            steps += [value * LANE_VALUES * self.hidden * self.lane_tokens / 2, self._solving_experts(experts)]
        return held + max(steps)

    def store_bytes(self, nodes: Sequence[Node]) -> float:
        grams = 4 * (len(self.lanes) + 1) * sum(site.columns**2 for site in self.structure.sites) * bool(self.streams)
        rows: float = self._expert_input_bytes() * len(nodes)
        if self.gathers_rows_ahead(nodes):
            rows = self._expert_input_bytes() + self._group_rows_bytes()
        in_each_layer = grams + rows if self.method.is_pipelined else max(grams, rows)
        return (self._layers_under_way + 1) * self.stream_bytes() + self._layers_under_way * in_each_layer

    def gathers_rows_ahead(self, nodes: Sequence[Node]) -> bool:
        """Groups that read the lanes need all of them on every node, and would read a spill back once each."""
        inputs = self._expert_input_bytes()
        room = _STORE_SHARE_OF_ROWS * min((node.store_bytes for node in nodes), default=0)
        return self._layers_under_way * inputs > room or len(nodes) * inputs > inputs + self._group_rows_bytes()

    @property
    def _layers_under_way(self) -> int:
        return min(self.workers + 1, len(self.plan.layers)) if self.method.is_pipelined else 1

    def _expert_input_bytes(self) -> int:
        """Of each token once. With two streams those are its inputs in both, and what the layer's output lacks."""
        experts = self.structure.experts
        if not (experts and self.plan.solved_groups(self.index)):
            return 0
        matrices = 2 * self.streams - bool(self.streams)
        return self.tokens * matrices * experts.hidden * self.value

    def _group_rows_bytes(self) -> float:
        return sum(map(self._routed_bytes, self.plan.solved_groups(self.index)))

    def _observing(self) -> float:
        """The pending sums of a lane's tree, and one shard's pass."""
        if not self.lanes:
            return 0
        shard = max(self.execution.shards, key=lambda shard: shard.tokens)
        depth = max(map(len, self.lanes)).bit_length() - 1
        grams = [4 * site.columns**2 for site in self.structure.sites] or [0]
        at_once = sum(grams) if self.method.calibrates_on != "quantized" else max(grams)
        outputs = sum(linear.rows for linear in self.structure.linears) / len(shard.batches)
        passing = self.value * shard.tokens * (self.streams * self.structure.kept_values + 2 * outputs)
        return depth * at_once + 1.5 * max(grams) + passing

    def _solving(self, site: Site) -> float:
        tiles = self.plan.tiles(self.index, site)
        return max((self._solver(tile.treatment.method, tile.rows, site.columns) for tile in tiles), default=0)

    def _solving_experts(self, experts: Experts) -> float:
        size = min(experts.count, self.execution.experts_per_group)
        weights = size * (2 + experts.gated) * experts.width * experts.hidden
        if not (treatment := self.plan.expert_treatment(self.index)):
            return 3 * self.value * weights
        first = self._solver(treatment.method, (1 + experts.gated) * experts.width, experts.hidden)
        drift = 4 * (size + 2) * experts.hidden**2 * (self.streams == 2)
        prior = 2 * self.value * PRIOR_TOKENS * experts.hidden
        rows = 2 * self._routed_bytes(range(size)) + min(self._expert_input_bytes(), self.execution.shared_rows_bytes)
        return (2 * self.value + 4) * weights + size * first + drift + prior + rows

    def _routed_bytes(self, group: range) -> float:
        """Under even routing. A token is held once, however many of the group's experts it goes to."""
        experts = self.structure.experts
        assert experts
        top_k = min(experts.count, self.recipe.calibration_top_k or experts.top_k)
        share = min(top_k / experts.count, self.recipe.max_expert_tokens / max(1, self.tokens))
        return (1 - (1 - share) ** len(group)) * self._expert_input_bytes()

    def _solver(self, method: str, rows: int, columns: int) -> float:
        grams, weights = _SOLVER_COPIES[method]
        return 4 * (grams * columns**2 + weights * rows * columns)
