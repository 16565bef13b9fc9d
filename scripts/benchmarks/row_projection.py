"""Time projecting a 32nd of the rows of a 32768 x 4096 weight, and its scratch memory, beside the whole product.

python scripts/benchmarks/row_projection.py
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from floors import best_seconds
from tables import table
from torch.profiler import ProfilerActivity, profile

import rayquant
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.rtn import round_to_nearest
from rayquant.runtime.linear import PackedLinear
from rayquant.runtime.weights import integer_weight

ROWS, COLUMNS, FIRST_ROW, BATCHES = 32768, 4096, 1000, (8, 128)


def linears() -> dict[str, torch.nn.Module]:
    from optimum import quanto

    dense = torch.nn.Linear(COLUMNS, ROWS, dtype=torch.bfloat16)
    found: dict[str, torch.nn.Module] = {"dense": dense}
    for bits in (4, 3):
        codes = round_to_nearest(dense.weight.float(), Scheme(bits, 128, True))
        found[f"packed, {bits} bits"] = PackedLinear(integer_weight(codes, bits, torch.bfloat16), torch.bfloat16)
    for qtype in (quanto.qint4, quanto.qint2):
        module = quanto.QLinear.from_module(dense, weights=qtype)
        module.freeze()
        found[f"optimum-quanto {qtype.name}, {type(module.weight).__name__}"] = module
    return found


def peak_bytes(work: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))


@torch.no_grad()
def main() -> None:
    found, rows = [], slice(FIRST_ROW, FIRST_ROW + ROWS // 32)
    for name, module in linears().items():
        found.append({"Weight": name})
        for tokens in BATCHES:
            inputs = torch.randn(tokens, COLUMNS, dtype=torch.bfloat16)
            whole, part = partial(module, inputs), partial(rayquant.project_rows, module, inputs, rows.start, rows.stop)
            assert torch.allclose(part(), whole()[:, rows], atol=0.02)
            found[-1][f"Time, {tokens} tokens"] = f"{best_seconds(part, 5) / best_seconds(whole, 3):.1%}"
            found[-1][f"Scratch, {tokens} tokens"] = f"{peak_bytes(part) / peak_bytes(whole):.1%}"
    print(table(found))


if __name__ == "__main__":
    main()
