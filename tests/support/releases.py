"""Tiny checkpoints in the encodings that large models are released in, each with a decoded twin.

The decoders follow the formats' definitions element by element, and share no code with rayquant's.
"""

import json
import shutil

import numpy as np
import tiny
import torch
from outputs import config_of, decode
from safetensors.torch import load_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
INT4_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4_WEIGHTS}},
}


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


def save_deepseek(folder):
    """kv_b_proj and the dense MLP are 192 rows high. Layer 2 and `mtp.` are for multi-token prediction."""

    def add_extra_layers(tensors):
        for key in [key for key in tensors if key.startswith("model.layers.1.")]:
            tensors[key.replace(".1.", ".2.", 1)] = tensors[key].flip(-1)
            if "experts" not in key:
                tensors[key.replace("model.layers.1.", "mtp.layers.0.")] = -tensors[key]
        for key in ("model.layers.2.eh_proj.weight", "model.layers.2.shared_head.head.weight", "mtp.fc.weight"):
            tensors[key] = 0.02 * torch.randn(256, 512).bfloat16()

    sizes = {"hidden_size": 256, "intermediate_size": 192, "q_lora_rank": 128, "kv_lora_rank": 128}
    tiny.save_model("deepseek_v3", folder, n_routed_experts=4, **sizes)
    tiny.edit_tensors(folder, add_extra_layers)
    return folder


def release(source, folder, encode, quantization):
    """`encode(key, tensor)` gives the stored tensors and their value, or None. Returns the release and its twin."""
    stored, values = {}, {}
    for key, tensor in load_file(source / "model.safetensors").items():
        pieces, value = encode(key, tensor) or ({key: tensor}, tensor)
        stored |= pieces
        values[key] = value.to(tensor.dtype)
    for name, tensors in (("encoded", stored), ("decoded", values)):
        shutil.copytree(source, folder / name)
        tiny.edit_tensors(folder / name, lambda old, new=tensors: (old.clear(), old.update(_contiguous(new))))
    edit_config(folder / "encoded", quantization_config=quantization)
    return folder / "encoded", folder / "decoded"


def fp8_blocks(key, weight):
    if "_proj" not in key or "eh_proj" in key:
        return None
    # Scales that differ widely, so that one taken from the wrong block shows.
    grid = [-(-size // 128) for size in weight.shape]
    scales = weight.abs().max().float() / 448 * (1 + 8 * torch.rand(grid))
    values = (weight / of_blocks(scales, weight.shape)).to(torch.float8_e4m3fn)
    return {key: values, f"{key}_scale_inv": scales}, values.float() * of_blocks(scales, weight.shape)


def of_blocks(scales, shape):
    return scales[torch.arange(shape[0])[:, None] // 128, torch.arange(shape[1]) // 128]


def mxfp4_stacks(key, weight):
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    count, columns, rows = weight.shape
    nibbles = torch.randint(16, (count, rows, columns // 32, 32))
    exponents = torch.randint(118, 121, nibbles.shape[:-1])
    values = E2M1[nibbles % 8] * (1 - 2 * (nibbles // 8)) * 2.0 ** (exponents[..., None] - 127)
    blocks = nibbles[..., 0::2] + 16 * nibbles[..., 1::2]
    return {f"{key}_blocks": blocks.byte(), f"{key}_scales": exponents.byte()}, values.flatten(2).mT


def int4_experts(key, weight):
    if ".experts." not in key:
        return None
    groups = weight.float().unflatten(1, (-1, 32))
    scales = (groups.abs().amax(-1) / 7).bfloat16()
    codes = ((groups / scales[..., None]).round().clamp(-8, 7) + 8).flatten(1).byte().numpy()
    words = torch.from_numpy(np.ascontiguousarray(codes[:, 0::2] + 16 * codes[:, 1::2]).view(np.int32))
    leaves = {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor(weight.shape).int()}
    stored = {key.removesuffix("weight") + leaf: tensor for leaf, tensor in leaves.items()}
    return stored, decode(leaves, INT4_CONFIG)


def _contiguous(tensors):
    return {key: tensor.contiguous() for key, tensor in tensors.items()}
