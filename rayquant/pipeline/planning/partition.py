"""Cutting the work into batches, shards, lanes and expert groups, from sizes and a memory budget."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby

import torch

from rayquant.blueprint import Execution, Hardware, Plan, Recipe, Shard
from rayquant.errors import RayquantError
from rayquant.methods.registry import method_of
from rayquant.models.structure import Experts
from rayquant.pipeline.planning.attention_memory import attention_bytes_per_token
from rayquant.pipeline.planning.model_info import ModelFacts
from rayquant.settings import ClusterSettings

_GIB = 1 << 30
_CPU_BUDGET, _GPU_BUDGET_SHARE = 4 * _GIB, 0.6
# Large enough for full-speed products, and on a CPU small enough to stay in its cache.
_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_MOST_EXPERTS_PER_GROUP = {"cpu": 4, "cuda": 32}
# So that several actors have work even in a small model.
_LEAST_GROUPS, _WANTED_SHARDS = 4, 128
_HELD_OUT_SHARE = 16
# A GPU's solver takes as many launches for a group as for one expert.
_MOST_GROUP_WEIGHTS = {"cpu": 96 << 20, "cuda": 384 << 20}
_MOST_TILE_WEIGHTS, _TILE_WEIGHT_BYTES = 32 << 20, 64
_SAVED_VALUES_PER_SECOND = 75e6
LANE_VALUES = 10
"""Copies of its hidden state that a token has while its lane waits for the experts."""


def plan_execution(
    settings: ClusterSettings,
    hardware: Hardware,
    threads: int,
    facts: ModelFacts,
    row_lengths: Sequence[int],
    recipe: Recipe | None = None,
) -> Execution:
    budget, dtype = memory_budget(settings, hardware), compute_dtype(hardware, facts.dtype)
    method = method_of(recipe) if recipe else None
    streams = 2 if not method or method.calibrates_on == "both" else 1
    value_bytes, tokens = streams * dtype.itemsize, sum(row_lengths)
    resident_tokens = max(1, budget // 3 // (value_bytes * max(layer.kept_values for layer in facts.layers)))
    lane_tokens = max(1, budget // 2 // (dtype.itemsize * LANE_VALUES * max(layer.hidden for layer in facts.layers)))
    score_bytes = attention_bytes_per_token(facts.namer.skeleton.model.config, dtype, max(row_lengths, default=0))
    batch_tokens = max(1, min(_BATCH_TOKENS[hardware.device], resident_tokens, budget // 3 // max(1, score_bytes)))
    # A shard has enough tokens to be worth its Gram matrices.
    widest = max(site.columns for layer in facts.layers for site in layer.sites)
    shard_tokens = min(max(batch_tokens, tokens // _WANTED_SHARDS, widest // 2), resident_tokens, lane_tokens)
    held_out = _held_out_rows(row_lengths, shard_tokens) if recipe and recipe.trains else 0
    shards = cut_shards(row_lengths[: len(row_lengths) - held_out], batch_tokens, shard_tokens)
    if held_out:
        batches = tuple((row,) for row in range(len(row_lengths) - held_out, len(row_lengths)))
        shards += (Shard(batches, sum(row_lengths[-held_out:])),)
    expert_rows = min(tokens, recipe.max_expert_tokens) if recipe else 0
    group_sizes = [
        min(
            _MOST_EXPERTS_PER_GROUP[hardware.device],
            math.ceil(layer.experts.count / _LEAST_GROUPS),
            _MOST_GROUP_WEIGHTS[hardware.device] // (3 * layer.experts.hidden * layer.experts.width),
            budget // 2 // _bytes_per_expert(layer.experts, value_bytes * expert_rows),
        )
        for layer in facts.layers
        if layer.experts
    ]
    group_size = max(1, min(group_sizes, default=1))
    sizes = group_size, resident_tokens, lane_tokens, min(_MOST_TILE_WEIGHTS, max(1, budget // _TILE_WEIGHT_BYTES))
    return Execution(hardware, threads, budget, str(dtype).removeprefix("torch."), shards, bool(held_out), *sizes)


def memory_budget(settings: ClusterSettings, hardware: Hardware) -> int:
    if settings.memory_budget:
        return int(settings.memory_budget * _GIB)
    return int(_GPU_BUDGET_SHARE * hardware.memory_bytes) if hardware.memory_bytes else _CPU_BUDGET


def compute_dtype(hardware: Hardware, model_dtype: str) -> torch.dtype:
    """16-bit arithmetic that a processor has to emulate is many times slower than float32."""
    native = hardware.native_bf16 if model_dtype == "bfloat16" else hardware.device == "cuda"
    dtype: torch.dtype = getattr(torch, model_dtype if native else "float32")
    return dtype


def cut_shards(
    row_lengths: Sequence[int], batch_tokens: int = _BATCH_TOKENS["cpu"], shard_tokens: int = _BATCH_TOKENS["cpu"]
) -> tuple[Shard, ...]:
    """Rows of equal length are batched together. A row longer than a batch is a batch of its own."""
    shards: list[Shard] = []
    longest_first = sorted(range(len(row_lengths)), key=lambda row: -row_lengths[row])
    for length, members in groupby(longest_first, key=lambda row: row_lengths[row]):
        rows, step = tuple(members), max(1, batch_tokens // length)
        for batch in (rows[start : start + step] for start in range(0, len(rows), step)):
            tokens = length * len(batch)
            if shards and shards[-1].tokens + tokens <= shard_tokens:
                shards[-1] = Shard((*shards[-1].batches, batch), shards[-1].tokens + tokens)
            else:
                shards.append(Shard((batch,), tokens))
    return tuple(shards)


def cut_lanes(execution: Execution, workers: int) -> list[range]:
    """Aligned runs of 2^k shards, which `tree_sum` adds up to the same bits whatever k is.

    A shard that is held out is the last lane, alone.
    """
    count = len(execution.shards) - execution.holds_out
    largest = max((shard.tokens for shard in execution.shards), default=1)
    sizes = [1 << k for k in range(count.bit_length() + 1) if k == 0 or largest << k <= execution.lane_tokens]

    def busiest_actor(size: int) -> int:
        return min(count, size * math.ceil(math.ceil(count / size) / workers))

    # The fewest lanes that keep the actors nearly as evenly loaded as single shards would.
    size = max(size for size in sizes if busiest_actor(size) <= 1.1 * busiest_actor(1))
    lanes = [range(start, min(start + size, count)) for start in range(0, count, size)]
    return [*lanes, range(count, count + 1)] if execution.holds_out else lanes


def save_interval(plan: Plan) -> float:
    """Seconds between saves of the activations, so that saving takes about a hundredth of the time."""
    values = plan.execution.tokens * max(layer.hidden for layer in plan.layers)
    return min(max(100 * values / _SAVED_VALUES_PER_SECOND, 10), 600)


def _held_out_rows(row_lengths: Sequence[int], most_tokens: int) -> int:
    """How many of the last rows judge the training: a sixteenth, and at least one."""
    if len(row_lengths) < 2:
        raise RayquantError("Training needs at least two calibration rows, since it holds one out.")
    totals = accumulate(reversed(row_lengths[len(row_lengths) - len(row_lengths) // _HELD_OUT_SHARE :]))
    return max(1, sum(total <= most_tokens for total in totals))


def _bytes_per_expert(experts: Experts, column_bytes: int) -> int:
    """Its rows, and the solver's float32 copies of its Gram matrix and its weights."""
    return 2 * column_bytes * experts.hidden + 4 * (4 * experts.hidden**2 + 12 * experts.hidden * experts.width)
