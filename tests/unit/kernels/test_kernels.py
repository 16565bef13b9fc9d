from functools import reduce

import pytest
import torch
from outputs import read_fields

from rayquant.kernels import packing
from rayquant.kernels.backend import allow_fast_products
from rayquant.kernels.divergence import token_scores
from rayquant.kernels.products import gram, tree_sum
from rayquant.kernels.quantizers.registry import quantizer_of
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.kernels.solver import triangular
from rayquant.kernels.solver.columns import ColumnSolver
from rayquant.kernels.solver.factor import as_feedback, factorise
from rayquant.methods.rtn import round_to_nearest


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    # A job that ran in this process may have allowed 16-bit products.
    allow_fast_products(torch.float32)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (5, 32), (1, 96), (4, 100)])
def test_packing_is_a_little_endian_bit_stream(bits, shape):
    codes = torch.randint(1 << bits, shape[::-1], dtype=torch.uint8).T
    words = packing.pack(codes, bits)
    assert (words.dtype, words.shape) == (torch.int32, (shape[0], -(-shape[1] * bits // 32)))
    fields = read_fields(words, bits)
    assert torch.equal(fields[:, : shape[1]], codes.long())
    assert not fields[:, shape[1] :].any()
    assert torch.equal(packing.unpack(words, bits, shape[1]), codes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [0, 5, 4500])
def test_gram_from_one_triangle(dtype, tokens):
    inputs = torch.randn(tokens, 300).to(dtype)
    wanted = inputs.double().T @ inputs.double()
    assert (gram(inputs) - wanted).norm() <= (1e-6 if dtype == torch.float32 else 4e-3) * wanted.norm()


@pytest.mark.parametrize("count", range(1, 20))
def test_tree_sum_gives_the_same_bits_for_any_lane_size(count):
    terms = list(torch.randn(count, 200) * 10 ** torch.randn(count, 1))
    for size in (2, 4, 8):
        shard_groups = [tree_sum(map(torch.clone, terms[start : start + size])) for start in range(0, count, size)]
        assert torch.equal(tree_sum(shard_groups), tree_sum(map(torch.clone, terms)))
    assert torch.allclose(tree_sum(map(torch.clone, terms)), reduce(torch.add, terms), atol=1e-3)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_plain_rounding_is_within_half_a_step(bits, symmetric):
    weight = torch.randn(6, 64)
    weight[0], weight[1], weight[2] = weight[0].abs() + 1, -weight[1].abs(), 0
    rounded = round_to_nearest(weight, Scheme(bits, 16, symmetric, "float32"))
    error = (rounded.dequantize(torch.float32) - weight).unflatten(1, (-1, 16))
    assert (error.abs() <= 0.5001 * rounded.scales[..., None]).all()
    assert (rounded.scales > 0).all()
    assert int(rounded.codes.max()) < 1 << bits


def test_float16_scales_are_never_zero_or_infinite():
    scheme = Scheme(4, 16, True, "float16")
    assert (round_to_nearest(torch.randn(2, 16) * 1e-12, scheme).scales > 0).all()
    with pytest.raises(Exception, match="too large for float16"):
        round_to_nearest(torch.randn(2, 16) * 1e9, scheme)


def textbook_gptq(weight, hessian, grid, scheme):
    """With the inverse and one column at a time, as the paper has it."""
    weight, upper = weight.double().clone(), torch.linalg.cholesky(hessian.double().inverse(), upper=True)
    scale, zero = (values.expand(-1, -1, scheme.group_size).flatten(1).double() for values in grid)
    codes = torch.zeros_like(weight)
    for j in range(weight.shape[1]):
        codes[:, j] = ((weight[:, j] / scale[:, j]).round() + zero[:, j]).clamp(0, 2**scheme.bits - 1)
        error = (weight[:, j] - (codes[:, j] - zero[:, j]) * scale[:, j]) / upper[j, j]
        weight[:, j:] -= error[:, None] * upper[j, j:]
    return codes


def correlated_gram(batch, columns):
    inputs = torch.randn(batch, 600, columns) @ (torch.eye(columns) + 0.2 * torch.randn(batch, columns, columns))
    return inputs.mT @ inputs + 50 * torch.eye(columns)


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_sweep_is_gptq(symmetric):
    scheme, weight, hessian = Scheme(3, 32, symmetric), torch.randn(2, 40, 160), correlated_gram(2, 160)
    quantizer = quantizer_of(scheme)
    outer = quantizer.prepare(weight)
    grid = quantizer.fit(quantizer.grouped(weight), outer)
    solver = ColumnSolver(weight, outer, torch.arange(160).expand(2, -1), quantizer)
    solver.use_grid(grid)
    solver.sweep(as_feedback(factorise(hessian.flip(1, 2), torch.zeros(2, 1)).lower.mT.flip(1, 2)))
    for index, codes in enumerate(solver.result().codes):
        wanted = textbook_gptq(weight[index], hessian[index], [values[index] for values in grid], scheme)
        # A tie that float32 breaks the other way changes the rest of its row.
        assert (codes == wanted).all(1).float().mean() > 0.9


def test_more_grids_and_revisiting_each_lower_the_output_error():
    scheme, weight, hessian = Scheme(4, 32, False), torch.randn(1, 200, 96), correlated_gram(1, 96)
    upper = factorise(hessian.flip(1, 2), torch.zeros(1, 1)).lower.mT.flip(1, 2)

    def loss(factors, revisit):
        quantizer = quantizer_of(scheme)
        solver = ColumnSolver(weight, quantizer.prepare(weight), torch.arange(96)[None], quantizer)
        solver.sweep_choosing_grids(as_feedback(upper.clone()), upper.diagonal(dim1=1, dim2=2) ** 2, factors)
        if revisit:
            solver.sweep(as_feedback(hessian.clone()), revisit=True)
        error = solver.result().dequantize(torch.float32) - weight
        return (error @ hessian * error).sum()

    several = (0.88, 0.92, 0.96, 1.0)
    assert loss(several, True) < loss(several, False) < 0.95 * loss((1.0,), False)


def test_damping_rises_for_the_matrices_that_need_it_and_says_so():
    singular, hopeless = torch.ones(8, 8), torch.eye(8) + 1e6 * (1 - torch.eye(8))
    factor = factorise(torch.stack([torch.eye(8), singular, hopeless]), torch.zeros(3, 1))
    assert factor.fallbacks == ["", "more damping: 0.01", "plain rounding: no damping gave a factorisation"]
    assert torch.allclose(factor.lower[1] @ factor.lower[1].T, singular + 0.015 * torch.eye(8), atol=1e-5)
    assert torch.equal(factor.lower[2], torch.eye(8))


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("columns", [40, 64, 300])
def test_factorising_and_dividing(columns, in_blocks):
    torch.manual_seed(0)
    inputs, rows = torch.randn(3, 2 * columns, columns), torch.randn(3, 7, columns)
    grams = inputs.mT @ inputs
    grams[1, -1, -1] = -1
    lower, failed = triangular.cholesky(grams.clone(), in_blocks)
    assert failed.tolist() == [False, True, False]
    assert torch.allclose(lower[::2], torch.linalg.cholesky(grams[::2]), atol=1e-3)
    assert torch.allclose(triangular.divided(rows[::2], lower[::2], in_blocks) @ grams[::2], rows[::2], atol=1e-3)


@pytest.mark.parametrize("step", [7, 50, 64])
def test_scores_from_slices_of_the_vocabulary(step):
    torch.manual_seed(0)
    source, labels = 8 * torch.randn(30, 50), torch.randint(50, [30])
    ours = source + 2 * torch.randn(30, 50) + 5
    wanted, found = source.log_softmax(-1), ours.log_softmax(-1)
    losses = (-one.gather(1, labels[:, None]).sum() for one in (found, wanted))
    sums = [(wanted.exp() * (wanted - found)).sum(), *losses, (source.argmax(1) == ours.argmax(1)).sum()]
    slices = zip(source.split(step, 1), ours.split(step, 1), strict=True)
    assert token_scores(slices, labels).sum(-1).tolist() == pytest.approx(torch.tensor(sums).tolist(), rel=1e-5)
