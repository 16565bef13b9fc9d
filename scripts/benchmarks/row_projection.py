"""Time projecting a 32nd of the rows of a weight, and its scratch memory, beside the whole product.

python scripts/benchmarks/row_projection.py [--rows 32768] [--columns 4096]
"""

import argparse
import timeit
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from tables import table
from torch.profiler import ProfilerActivity, profile

import rayquant
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.rtn import round_to_nearest
from rayquant.runtime.linear import PackedLinear
from rayquant.runtime.weights import integer_weight

# Not at the edge of any block.
FIRST_ROW = 1000
BATCHES = (8, 128)


def linears(rows: int, columns: int) -> dict[str, torch.nn.Module]:
    from optimum import quanto

    dense = torch.nn.Linear(columns, rows, dtype=torch.bfloat16)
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


def best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=5))


@torch.no_grad()
def main(rows: int, columns: int) -> None:
    stop = FIRST_ROW + rows // 32
    results = []
    for name, module in linears(rows, columns).items():
        result = {"Weight": name}
        for tokens in BATCHES:
            inputs = torch.randn(tokens, columns, dtype=torch.bfloat16)
            whole = partial(module, inputs)
            part = partial(rayquant.project_rows, module, inputs, FIRST_ROW, stop)
            assert torch.allclose(part(), whole()[:, FIRST_ROW:stop], atol=0.02)
            result[f"Time, {tokens} tokens"] = f"{best_seconds(part) / best_seconds(whole):.1%}"
            result[f"Scratch, {tokens} tokens"] = f"{peak_bytes(part) / peak_bytes(whole):.1%}"
        results.append(result)
    print(table(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=32768)
    parser.add_argument("--columns", type=int, default=4096)
    main(**vars(parser.parse_args()))
