"""Time decoding with a packed model beside transformers' floats, and projecting rows beside the whole product.

python scripts/runtime_benchmark.py decode SOURCE CHECKPOINT
python scripts/runtime_benchmark.py rows
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import rayquant
from rayquant.kernels.scheme import Scheme
from rayquant.methods.rtn import round_plainly
from rayquant.runtime.linear import PackedLinear
from rayquant.runtime.weights import integer_weight

TOKENS, ROWS, COLUMNS, BATCH = 32, 32768, 4096, 8


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def decode(source: str, checkpoint: str) -> None:
    print("| Model | Tokens a second | GiB of weights |\n|---|---|---|")
    floats = partial(transformers.AutoModelForCausalLM.from_pretrained, source, dtype="auto")
    for name, load in (("transformers", floats), ("rayquant.load", partial(rayquant.load, checkpoint, device="cpu"))):
        model, prompt = load(), torch.arange(100, 108)[None]
        write = partial(model.generate, prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
        size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        print(f"| {name} | {TOKENS / best_seconds(write, 2):.1f} | {size / 2**30:.2f} |", flush=True)


def linears() -> dict[str, torch.nn.Module]:
    from optimum import quanto

    dense = torch.nn.Linear(COLUMNS, ROWS, dtype=torch.bfloat16)
    found: dict[str, torch.nn.Module] = {"dense": dense}
    for bits in (4, 3):
        codes = round_plainly(dense.weight.float(), Scheme(bits, 128, True))
        found[f"packed, {bits} bits"] = PackedLinear(integer_weight(codes, bits, torch.bfloat16), torch.bfloat16)
    for qtype in (quanto.qint4, quanto.qint2):
        module = quanto.QLinear.from_module(dense, weights=qtype)
        module.freeze()
        found[f"optimum-quanto {qtype.name}, {type(module.weight).__name__}"] = module
    return found


def allocated_bytes(work: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    return sum(max(0, event.self_cpu_memory_usage) for event in profiler.events())


def rows() -> None:
    print("| Weight | Whole product, ms | A 32nd of the rows, ms | Share of the bytes allocated |\n|---|---|---|---|")
    inputs, start = torch.randn(BATCH, COLUMNS, dtype=torch.bfloat16), 1000
    for name, module in linears().items():
        whole, part = partial(module, inputs), partial(rayquant.project_rows, module, inputs, start, start + ROWS // 32)
        assert torch.allclose(part(), whole()[:, start : start + ROWS // 32], atol=0.02)
        times = " | ".join(f"{1000 * best_seconds(work, 3):.1f}" for work in (whole, part))
        print(f"| {name} | {times} | {allocated_bytes(part) / allocated_bytes(whole):.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["decode", "rows"])
    parser.add_argument("models", nargs="*")
    args = parser.parse_args()
    with torch.no_grad():
        decode(*args.models) if args.what == "decode" else rows()


if __name__ == "__main__":
    main()
