"""Each format's tensors, against readers that are written from its description."""

from contextlib import nullcontext

import pytest
import torch
from outputs import (
    decode,
    is_ignored,
    read_fields,
)

from rayquant import RayquantError
from rayquant.formats import adapter
from rayquant.formats.declaration import Declaration
from rayquant.formats.registry import FORMATS, format_of
from rayquant.kernels.quantizers.scheme import Scheme
from rayquant.methods.rtn import round_to_nearest

INTEGER_FORMATS = [name for name in FORMATS if name not in ("compressed-tensors-fp8", "paroquant", "qqq")]
GRIDS = [
    (name, bits, group_size)
    for name in INTEGER_FORMATS
    for bits in ((4,) if "awq" in name else (2, 3, 4, 8))
    for group_size in ((64, 128) if name == "awq-gemv" else (16, 64, -1))
]


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("name", "bits", "group_size"), GRIDS)
def test_our_reader_and_an_independent_one_get_the_intended_weights(name, bits, group_size, symmetric):
    torch.manual_seed(0)
    codec = FORMATS[name]
    scheme, weight = Scheme(bits, group_size, symmetric, codec.scale_dtype("bfloat16")), torch.randn(192, 384)
    weight[::3] = weight[::3].abs()  # all-positive groups have the zero point 0
    rounded, config = round_to_nearest(weight, scheme), codec.describe(Declaration(scheme))
    leaves = {leaf: tensor.contiguous() for leaf, tensor in codec.encode(rounded, scheme).items()}
    assert torch.equal(decode(leaves, config), rounded.dequantize(torch.float32))
    reader = format_of(config)
    assert torch.equal(reader.decode(leaves, config).dequantize(torch.float32), rounded.dequantize(torch.float32))
    assert reader.shape({leaf: tensor.shape for leaf, tensor in leaves.items()}, config) == weight.shape


def test_gptqmodels_version_1_zero_points_borrow_from_their_neighbours():
    torch.manual_seed(0)
    scheme, weight = Scheme(4, 16, False, "float16"), torch.randn(32, 64)
    weight[::3] = weight[::3].abs()
    rounded = round_to_nearest(weight, scheme)
    leaves = FORMATS["gptq-v2"].encode(rounded, scheme)
    leaves["qzeros"] -= 0x11111111
    config = {"quant_method": "gptq", "format": "gptq", "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    assert torch.equal(format_of(config).decode(leaves, config).zeros, rounded.zeros)


@pytest.mark.parametrize("group_size", [128, -1])
def test_qqq_puts_each_code_and_scale_where_its_kernel_looks(group_size):
    torch.manual_seed(0)
    codec, scheme = FORMATS["qqq"], Scheme(4, group_size, True, "float32", "qqq")
    weight, is_grouped = round_to_nearest(torch.randn(192, 256), scheme), group_size > 0
    leaves = {leaf: tensor.contiguous() for leaf, tensor in codec.encode(weight, scheme).items()}
    line, word, nibble = torch.meshgrid(*map(torch.arange, (256 // 16, 2 * 192, 8)), indexing="ij")
    element = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7] if is_grouped else [4, 0, 5, 1, 6, 2, 7, 3])[nibble]
    thread = word % 128 // 4
    rows = 64 * (word // 128) + 16 * (word % 4) + thread // 4 + 8 * (element // 4)
    codes = weight.codes[rows, 16 * line + 4 * (thread % 4) + element % 4].long()
    assert torch.equal(read_fields(leaves["B"], 4), (codes if is_grouped else (codes - 8) % 16).flatten(1))
    place = torch.arange(192)
    by_row = place // 32 * 32 + 2 * (place % 32 // 8) + 8 * (place % 8 // 2) + place % 2
    by_group = place // 64 * 64 + 8 * (place % 8) + place % 64 // 8
    assert torch.equal(leaves["s_channel"], (weight.row_scales if is_grouped else weight.scales / 16)[by_row].T)
    assert torch.equal(leaves["s_group"], weight.scales[by_group].T if is_grouped else torch.empty(0))
    read = codec.decode(leaves, codec.describe(Declaration(scheme)))
    assert torch.equal(read.dequantize(torch.float32), weight.dequantize(torch.float32))
    del leaves["s_group"]
    with pytest.raises(KeyError) if is_grouped else nullcontext():
        assert torch.equal(codec.decode(leaves, codec.describe(Declaration(scheme))).codes, weight.codes)


def test_compressed_tensors_names_fused_linears_and_packed_experts_as_sglang_needs():
    scheme, describe = Scheme(4, 128, True), FORMATS["compressed-tensors"].describe
    linears = dict.fromkeys(["a.q_proj", "a.k_proj", "a.v_proj", "b.q_a_proj", "b.kv_a_proj_with_mqa"], scheme)
    declared = {"floats": ["c.in_proj_a", "c.in_proj_b"], "fp8": ["a.o_proj"]}
    config = describe(Declaration(scheme, linears, **declared))
    assert {"a.qkv_proj", "b.fused_qkv_a_proj_with_mqa"} < set(config["config_groups"]["group_0"]["targets"])
    assert is_ignored("c.in_proj_ba", config)
    assert config["format"] == "mixed-precision"
    config = describe(Declaration(scheme, linears, {"layers.0.mlp.experts": scheme}, **declared))
    formats = [one["format"] for one in (config, *config["config_groups"].values())]
    assert formats == ["pack-quantized", "pack-quantized", "float-quantized"]


def test_an_adapter_targets_mixtrals_experts_by_the_usual_names():
    ranks = dict.fromkeys(["a.o_proj", "a.experts.0.w1", "a.experts.0.w2", "a.experts.0.w3"], 8)
    assert adapter.describe(ranks)["target_modules"] == ["down_proj", "gate_proj", "o_proj", "up_proj"]


def test_an_unknown_layout_is_not_read_as_a_known_one():
    with pytest.raises(RayquantError, match="gptq layout marlin"):
        format_of({"quant_method": "gptq", "checkpoint_format": "marlin"})


def test_another_tools_activation_order_is_honoured():
    torch.manual_seed(0)
    scheme, codec = Scheme(4, 16, True, "float16"), FORMATS["gptq"]
    rounded, groups = round_to_nearest(torch.randn(32, 64), scheme), torch.randperm(64).int() // 16
    leaves = codec.encode(rounded, scheme) | {"g_idx": groups}
    wanted = (rounded.codes.float() - 8) * rounded.scales.float()[:, groups]
    assert torch.equal(codec.decode(leaves, codec.describe(Declaration(scheme))).dequantize(torch.float32), wanted)
