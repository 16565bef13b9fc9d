"""`python triton_checks.py compare|compile`, for test_triton.py."""

import sys
import warnings
from importlib import import_module
from pkgutil import iter_modules
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from rayquant.kernels import fast_path, gpu, packing
from rayquant.kernels.fast_path import Draws, FastPath, FastPathWarning
from rayquant.kernels.grouped_products import GATHERED_GRAMS, gathered_grams
from rayquant.kernels.quantizers.integer import WEIGHTED_SEARCH, search_weighted_grids
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.kernels.rotation import ROTATE_GROUPS, rotate_groups
from rayquant.kernels.solver.round_block import ROUND_BLOCK

SCHEMES = Scheme(4, 128, True), Scheme(2, 32, False, "float16"), Scheme(3, -1, False, "float32"), Scheme(8, 48, True)
# The first variant of each is the usual one.
VARIANTS = {
    ROUND_BLOCK: [(64,), (16, 5), (48, 32), (128, 20)],
    WEIGHTED_SEARCH: [(scheme,) for scheme in SCHEMES],
    GATHERED_GRAMS: [(torch.bfloat16,), (torch.float16,), (torch.float32,)],
    packing.PACK: [(bits,) for bits in (4, 1, 2, 3, 5, 6, 7, 8)],
    packing.UNPACK: [(bits,) for bits in (4, 1, 2, 3, 5, 6, 7, 8)],
    ROTATE_GROUPS: [(torch.bfloat16, 128), (torch.float16, 16), (torch.float32, 48)],
}
ENTRANCES = {
    WEIGHTED_SEARCH: search_weighted_grids,
    GATHERED_GRAMS: gathered_grams,
    packing.PACK: packing.pack,
    packing.UNPACK: packing.unpack,
    ROTATE_GROUPS: rotate_groups,
}


def launcher(path):
    file, name = path.fast.split(":")
    return getattr(import_module(f"{gpu.__name__}.{file}"), name)


def compare():
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    fast_path.DEVICE_TYPES.add(device.type)
    warnings.simplefilter("error", FastPathWarning)
    if device.type == "cpu":
        # The interpreter multiplies the bits of bfloat16 matrices as if they were integers.
        VARIANTS[GATHERED_GRAMS].remove((torch.bfloat16,))
    for path, variants in VARIANTS.items():
        for variant in variants:
            if entrance := ENTRANCES.get(path):
                # The function that the product calls has to reach the kernel, and on other values than the check's.
                draws = Draws(device)
                draws.normal(1)
                arguments = next(iter(path.trials(draws, *variant)))
                wanted = path.plain(*arguments)
                assert path.on(device, *variant) is not path.plain
                with patch.object(torch.cuda, "device_of", wraps=torch.cuda.device_of) as launches:
                    torch.testing.assert_close(entrance(*arguments), wanted)
                assert launches.call_count == 1, path.fast
            else:
                assert path.on(device, *variant) is not path.plain

    values, *others = next(iter(ROTATE_GROUPS.trials(Draws(device), torch.float32, 48)))
    assert rotate_groups(values.requires_grad_(), *others).requires_grad

    right = launcher(ROUND_BLOCK)
    wrong = FastPath(ROUND_BLOCK.plain, lambda w, t, f, *rest: right(w, t, 0 * f, *rest), ROUND_BLOCK.trials)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert wrong.on(device, 16, 5) is wrong.plain
    assert "not close" in str(caught[-1].message)


def compile_all():
    """With the types and constants of real launches, and pointers and sizes aligned as a real model's are."""
    compiled = []

    def compile_instead(kernel, *arguments, grid, warmup, num_warps=4, **constants):
        signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
        aligned = {
            (place,): [["tt.divisibility", 16]]
            for place, argument in enumerate(arguments)
            if isinstance(argument, torch.Tensor) or (isinstance(argument, int) and argument % 16 == 0)
        }
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
        for capability in (80, 90):
            binary = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": num_warps})
            assert binary.asm["cubin"] and f"sm_{capability}" in binary.asm["ptx"]
            # What the smallest GPUs of these generations give a program.
            assert binary.metadata.shared <= 99 * 1024, (kernel, binary.metadata.shared)
        compiled.append(kernel.fn.__module__.rpartition(".")[2])

    with patch.object(JITFunction, "run", compile_instead), patch.object(torch.Tensor, "gather", _first_only()):
        for path, (usual, *_) in VARIANTS.items():
            launcher(path)(*next(iter(path.trials(Draws(torch.device("cpu")), *usual))))
    assert {*compiled, "levels"} == {module.name for module in iter_modules(gpu.__path__)}


def _first_only():
    """No kernel runs, so the indices that one would write hold anything."""
    gather = torch.Tensor.gather
    return lambda values, axis, indices: gather(values, axis, torch.zeros_like(indices))


if __name__ == "__main__":
    {"compare": compare, "compile": compile_all}[sys.argv[1]]()
