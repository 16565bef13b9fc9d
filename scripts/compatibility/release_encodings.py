"""The encodings that large models are released in. Each function gives a tensor's stored form, or None to leave it."""

import re

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
FP8_BLOCK = 128
INT4_GROUP = 32
MXFP4_GROUP = 32

FP8_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MXFP4_CONFIG = {"quant_method": "mxfp4"}
INT4_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": INT4_GROUP},
        }
    },
}
_FP8_LINEAR = re.compile(r"(?<!eh)(?<!weights)_proj(_with_mqa)?\.weight|\.(w[123k]|wq_b)\.weight")


def fp8_linear(key: str, weight: Tensor) -> Tensors | None:
    if not _FP8_LINEAR.search(key):
        return None
    rows, columns = (torch.arange(size) // FP8_BLOCK for size in weight.shape)
    # Scales that differ widely, so that one taken from the wrong block shows.
    spread = 1 + 8 * torch.rand(int(rows[-1]) + 1, int(columns[-1]) + 1)
    scales = spread * weight.abs().max().float() / torch.finfo(torch.float8_e4m3fn).max
    values = weight / scales[rows[:, None], columns]
    return {key: values.to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}


def mxfp4_experts(key: str, weight: Tensor) -> Tensors | None:
    """Random bytes serve as well as rounded weights would."""
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, columns, rows = weight.shape
    groups = (experts, rows, columns // MXFP4_GROUP)
    return {
        f"{key}_blocks": torch.randint(256, (*groups, MXFP4_GROUP // 2), dtype=torch.uint8),
        f"{key}_scales": torch.randint(120, 123, groups, dtype=torch.uint8),
    }


def int4_experts(key: str, weight: Tensor) -> Tensors | None:
    if ".experts." not in key:
        return None
    groups = weight.float().unflatten(1, (-1, INT4_GROUP))
    scales = (groups.abs().amax(-1) / 7).bfloat16()
    codes = (groups / scales[..., None]).round().clamp(-8, 7).add(8).flatten(1).byte()
    pairs = codes[:, 0::2] + 16 * codes[:, 1::2]
    return {
        f"{key}_packed": pairs.contiguous().view(torch.int32),
        f"{key}_scale": scales,
        f"{key}_shape": torch.tensor(weight.shape).int(),
    }
