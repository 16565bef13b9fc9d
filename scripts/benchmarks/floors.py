"""The least time that each stage of a job could take: its necessary arithmetic and bytes, at this machine's rates."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rayquant.job_plan import Plan
from rayquant.kernels.backend import allow_fast_products
from rayquant.kernels.products import fast_dtype
from rayquant.methods.registry import mode_of
from rayquant.models.structure import LayerStructure

STAGES = "passes and statistics", "dense solves", "experts", "check rows", "other tasks"
PASSES, DENSE, EXPERTS, CHECKS, OTHER = STAGES
_STAGES = {
    "solving experts": EXPERTS,
    **dict.fromkeys(["embedding", "observing", "adding", "routing", "advancing"], PASSES),
    **dict.fromkeys(["scaling", "folding", "solving", "refitting"], DENSE),
    "comparing": CHECKS,
}


def stage_of(task: str) -> str:
    return next((stage for prefix, stage in _STAGES.items() if task.startswith(prefix)), OTHER)


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


@dataclass(frozen=True)
class Rates:
    """For each second: operations of the fastest products and of float32 ones, and bytes that are copied."""

    fast: float
    exact: float
    copying: float

    @classmethod
    def measured(cls) -> "Rates":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        size, octets = 8192 if device.type == "cuda" else 2048, torch.ones(2, 256 << 20, dtype=torch.uint8)
        allow_fast_products(fast_dtype(device))

        def products(dtype: torch.dtype) -> float:
            matrix = torch.randn(size, size, dtype=dtype, device=device)
            return 2 * size**3 / best_seconds(lambda: matrix @ matrix.T, 8)

        copying = octets[0].nbytes / best_seconds(lambda: octets[0].copy_(octets[1]), 3)
        return cls(products(fast_dtype(device)), products(torch.float32), copying)

    def __str__(self) -> str:
        fast, exact, copying = (f"{rate / 1e9:,.0f}" for rate in (self.fast, self.exact, self.copying))
        return f"{fast} GFLOP/s in 16 bits, {exact} in float32, and {copying} GB/s"


def floors(plan: Plan, row_length: int, check_lengths: list[int], head_weights: int, rates: Rates) -> Counter[str]:
    """Seconds, by stage. Only matrix products and one read of the weights count: rounding and norms are free."""
    method, tokens, seconds = plan.recipe.method, plan.execution.tokens, Counter()
    streams = mode_of(plan.recipe).models

    def statistics(rows: int, columns: int) -> int:
        """For a token: one triangle of the Gram matrix, and with two streams their drift."""
        return columns**2 * bool(streams) + 2 * columns * min(rows, columns) * (streams == 2)

    def solving(rows: int, columns: int) -> float:
        """AWQ scores 40 scales on 48 rows and 5 on 384. A refit adds a factorisation, and it and a sweep 6 N K²."""
        cube, sweep = columns**3 / 3 / rates.exact, rows * columns**2 / rates.exact
        own = {"rtn": 0, "awq": 2 * 3840 * columns**2 / rates.fast, "gptq": cube + sweep}
        return own.get(method, 2 * cube + 7 * sweep) + 2 * rows * columns / rates.copying

    for index, layer in enumerate(plan.layers):
        needed = _forward(layer, row_length, with_experts=index < len(plan.layers) - 1)
        seconds[PASSES] += tokens * streams * needed / rates.fast
        seconds[CHECKS] += sum(2 * length * _forward(layer, length, True) for length in check_lengths) / rates.fast
        for input_group in (input_group for input_group in layer.input_groups if input_group.linears):
            rows = sum(linear.rows for linear in input_group.linears)
            seconds[PASSES] += tokens * statistics(rows, input_group.columns) / rates.fast
            seconds[DENSE] += solving(rows, input_group.columns)
        if experts := layer.experts:
            shapes = ((1 + experts.gated) * experts.width, experts.hidden), (experts.hidden, experts.width)
            for_a_token = streams * 2 * shapes[0][0] * shapes[0][1] + sum(statistics(*shape) for shape in shapes)
            seconds[EXPERTS] += tokens * experts.top_k * for_a_token / rates.fast
            seconds[EXPERTS] += experts.count * sum(solving(*shape) for shape in shapes)
    seconds[CHECKS] += 4 * sum(check_lengths) * head_weights / rates.fast
    return seconds


def _forward(layer: LayerStructure, length: int, with_experts: bool) -> int:
    """Operations for a token. Causal attention meets half of the row, twice."""
    weights = sum(linear.rows * linear.columns for linear in layer.linears)
    if (experts := layer.experts) and with_experts:
        weights += experts.top_k * (2 + experts.gated) * experts.hidden * experts.width
    return 2 * weights + 2 * length * sum(linear.columns for linear in layer.linears if "o_proj" in linear.name)
