"""Cutting the work into batches, shards, lanes and expert groups, from sizes and a memory budget."""

import math
from collections.abc import Sequence
from itertools import groupby

from rayquant.models.structure import Experts, LayerStructure
from rayquant.plan import Execution, Hardware, Shard
from rayquant.settings import ClusterSettings

_GIB = 1 << 30
_CPU_BUDGET, _GPU_BUDGET_SHARE = 4 * _GIB, 0.6
# Large enough for full-speed products, and on a CPU small enough to stay in its cache.
_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_MOST_EXPERTS_PER_GROUP = {"cpu": 8, "cuda": 32}
# So that several actors have work even in a small model.
_LEAST_GROUPS, _WANTED_SHARDS = 4, 128


def plan_execution(
    settings: ClusterSettings,
    hardware: Hardware,
    threads: int,
    model_dtype: str,
    layers: Sequence[LayerStructure],
    row_lengths: Sequence[int],
    max_expert_tokens: int,
) -> Execution:
    if settings.memory_budget:
        budget = settings.memory_budget * _GIB
    else:
        budget = _GPU_BUDGET_SHARE * hardware.memory_bytes if hardware.memory_bytes else _CPU_BUDGET
    # 16-bit arithmetic that a processor has to emulate is many times slower than float32.
    native = hardware.native_bf16 if model_dtype == "bfloat16" else hardware.device == "cuda"
    compute_dtype = model_dtype if native else "float32"
    item_bytes, tokens = 4 if compute_dtype == "float32" else 2, sum(row_lengths)
    resident_tokens = int(budget / 2 / (item_bytes * max(map(_values_per_token, layers))))
    batch_tokens = min(_BATCH_TOKENS[hardware.device], resident_tokens)
    shard_tokens = min(max(batch_tokens, tokens // _WANTED_SHARDS), resident_tokens)
    group_sizes = [
        min(
            _MOST_EXPERTS_PER_GROUP[hardware.device],
            math.ceil(layer.experts.count / _LEAST_GROUPS),
            int(budget / 2 / _bytes_per_expert(layer.experts, item_bytes * min(tokens, max_expert_tokens))),
        )
        for layer in layers
        if layer.experts
    ]
    shards = cut_shards(row_lengths, batch_tokens, shard_tokens)
    return Execution(hardware, threads, compute_dtype, shards, max(1, min(group_sizes, default=1)), resident_tokens)


def cut_shards(row_lengths: Sequence[int], batch_tokens: int, shard_tokens: int) -> tuple[Shard, ...]:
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
    """Aligned runs of 2^k shards, which `tree_sum` adds up to the same bits whatever k is."""
    count = len(execution.shards)
    largest = max((shard.tokens for shard in execution.shards), default=1)
    sizes = [1 << k for k in range(count.bit_length() + 1) if k == 0 or largest << k <= execution.resident_tokens]

    def busiest_actor(size: int) -> int:
        return min(count, size * math.ceil(math.ceil(count / size) / workers))

    # The fewest lanes that keep the actors nearly as evenly loaded as single shards would.
    size = max(size for size in sizes if busiest_actor(size) <= 1.1 * busiest_actor(1))
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _values_per_token(layer: LayerStructure) -> int:
    """Every linear's input and output, and for experts their float32 sum and the rows cut for the groups."""
    dense = sum(2 * site.columns for site in layer.sites) + sum(linear.rows for linear in layer.linears)
    return max(1, dense + (10 * layer.experts.hidden if layer.experts else 0))


def _bytes_per_expert(experts: Experts, column_bytes: int) -> int:
    """Its rows, and the solver's float32 copies of its Gram matrix and its weights."""
    return 2 * column_bytes * experts.hidden + 4 * (4 * experts.hidden**2 + 12 * experts.hidden * experts.width)
