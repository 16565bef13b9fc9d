"""The packed linear, and projecting some of its rows."""

import pytest
import torch
from outputs import distance
from torch.nn.functional import linear

import rayquant
from rayquant import RayquantError
from rayquant.kernels.quantizers.quantized import LowRank
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.rtn import round_to_nearest
from rayquant.runtime.linear import PackedLinear
from rayquant.runtime.weights import Int4Weight, integer_weight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANGES = [(0, 200), (0, 64), (3, 70), (64, 192), (130, 131), (199, 200), (7, 7)]
CLOSE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def packed_linear(bits, group_size, dtype):
    """With a bias and an adapter, and its float weight."""
    torch.manual_seed(0)
    codes = round_to_nearest(torch.randn(200, 256, device=DEVICE), Scheme(bits, group_size, False))
    bias, down, up = (torch.randn(shape, device=DEVICE).to(dtype) / 4 for shape in ([200], [4, 256], [200, 4]))
    module = PackedLinear(integer_weight(codes, bits, dtype), dtype, bias, LowRank(down, up))
    return module, codes.dequantize(torch.float32)


@pytest.mark.parametrize("dtype", CLOSE)
@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, 128), (4, -1), (4, 16), (3, 64), (8, -1)])
def test_any_leading_dimensions_and_any_rows(bits, group_size, dtype):
    module, weight = packed_linear(bits, group_size, dtype)
    assert DEVICE == "cuda" or isinstance(module.packed, Int4Weight) == (bits == 4 and group_size != 16)
    weight += module.lora_B.float() @ module.lora_A.float()
    assert distance(module.weight.detach(), weight.detach()) < CLOSE[dtype]
    for leading in ([], [2, 3], [300], [0], [2, 0]):
        inputs = torch.randn(*leading, 256, device=DEVICE).to(dtype)
        wanted = linear(inputs.float(), weight, module.bias.float())
        for start, stop in RANGES:
            found = rayquant.project_rows(module, inputs, start, stop) if stop - start < 200 else module(inputs)
            assert (found.shape, found.dtype) == (wanted[..., start:stop].shape, dtype)
            assert torch.allclose(found.float(), wanted[..., start:stop], atol=60 * CLOSE[dtype])


@pytest.mark.parametrize("bits", [3, 4])
def test_gradients_reach_the_input_and_the_adapter(bits):
    module, weight = packed_linear(bits, 64, torch.float32)
    inputs = torch.randn(2, 5, 256, device=DEVICE, requires_grad=True)
    leaves, plain = (inputs, module.lora_A, module.lora_B), weight + module.lora_B @ module.lora_A
    found = torch.autograd.grad(rayquant.project_rows(module, inputs, 3, 150).square().sum(), leaves)
    wanted = torch.autograd.grad(linear(inputs, plain, module.bias)[..., 3:150].square().sum(), leaves)
    assert all(distance(*pair) < 1e-4 for pair in zip(found, wanted, strict=True))


def test_rows_of_a_dense_linear_and_ranges_that_do_not_exist():
    module, inputs = torch.nn.Linear(16, 10), torch.randn(3, 16)
    assert torch.allclose(rayquant.project_rows(module, inputs, 2, 9), module(inputs)[:, 2:9], atol=1e-6)
    for start, stop in [(-1, 3), (4, 3), (0, 11)]:
        with pytest.raises(RayquantError, match="not among the linear's 10"):
            rayquant.project_rows(module, inputs, start, stop)


@pytest.mark.parametrize(
    ("qtype", "dtype", "columns", "kind"),
    [
        # For these, quanto compiles an extension.
        pytest.param("qint2", torch.float32, 256, "WeightQBitsTensor", marks=pytest.mark.exhaustive),
        pytest.param("qint4", torch.float32, 192, "WeightQBitsTensor", marks=pytest.mark.exhaustive),
        pytest.param("qint4", torch.float16, 100, "WeightQBitsTensor", marks=pytest.mark.exhaustive),
        ("qint4", torch.bfloat16, 256, "TinyGemmWeightQBitsTensor"),
    ],
)
def test_rows_of_optimum_quantos_weights(qtype, dtype, columns, kind):
    quanto = pytest.importorskip("optimum.quanto")
    torch.manual_seed(0)
    rows = 208 if "Tiny" in kind else 203
    model = torch.nn.Sequential(torch.nn.Linear(columns, rows, dtype=dtype))
    quanto.quantize(model, weights=getattr(quanto, qtype))
    quanto.freeze(model)
    assert type(model[0].weight).__name__ == kind
    inputs = torch.randn(2, 3, columns, dtype=dtype)
    with torch.no_grad():
        wanted = model(inputs)
        for start, stop in [*RANGES, (100, rows)]:
            found = rayquant.project_rows(model[0], inputs, start, stop)
            assert torch.allclose(found, wanted[..., start:stop], atol=CLOSE[dtype])
