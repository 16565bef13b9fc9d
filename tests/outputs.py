"""Reading what rayquant wrote, with none of its code."""

import hashlib
import json
import re
import shutil
import tempfile

import numpy as np
import torch
import transformers
from pyarrow import parquet
from safetensors.torch import load_file, save_file

PACKED_LEAVES = {"weight_packed", "weight_scale", "weight_shape", "weight_zero_point"}
PACKED_LEAVES |= {"qweight", "qzeros", "scales", "g_idx"}


def tensors_of(folder):
    return {key: tensor for file in sorted(folder.glob("*.safetensors")) for key, tensor in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def report_of(folder):
    return parquet.read_table(folder / "rayquant-report.parquet").to_pylist()


def digests(folder, pattern="model*"):
    files = (file for file in folder.rglob(pattern) if file.is_file())
    return {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def read_fields(words, bits):
    """Bit by bit, from a little-endian stream along the last axis."""
    stream = np.unpackbits(words.contiguous().numpy().view(np.uint8), axis=-1, bitorder="little")
    fields = stream[..., : stream.shape[-1] // bits * bits].reshape(*stream.shape[:-1], -1, bits)
    return torch.from_numpy(fields @ (1 << np.arange(bits)))


def matches(module, entries):
    """As compressed-tensors reads `targets` and `ignore`."""
    return any(re.match(entry[3:], module) if entry.startswith("re:") else entry == module for entry in entries)


def is_ignored(module, config):
    return matches(module, config["ignore"])


def scheme_of(module, config):
    """The bits, group size and symmetry that a loader expects of a linear, or None if it expects floats."""
    if config["quant_method"] != "compressed-tensors":
        hits = (item for item in config.get("dynamic", {}).items() if re.match(item[0][2:], module))
        pattern, overrides = next(hits, ("+:", {}))
        own = config | overrides
        return None if pattern[0] == "-" else (own["bits"], own["group_size"], own.get("sym"))
    if is_ignored(module, config):
        return None
    groups = config["config_groups"].values()
    named = [group for group in groups if matches(module, group["targets"])]
    (group,) = named or [group for group in groups if "Linear" in group["targets"]]
    return group["weights"]["num_bits"], group["weights"].get("group_size", -1), group["weights"]["symmetric"]


def decode(leaves, config, module="linear"):
    """One linear's float32 weight."""
    bits = scheme_of(module, config)[0]
    if config["quant_method"] == "compressed-tensors":
        rows, columns = leaves["weight_shape"].tolist()
        codes, scales = read_fields(leaves["weight_packed"], bits)[:, :columns], leaves["weight_scale"]
        zeros = torch.full(scales.shape, 1 << (bits - 1))
        if "weight_zero_point" in leaves:
            zeros = read_fields(leaves["weight_zero_point"].T, bits).T[:rows]
    elif config["quant_method"] == "awq":
        scales = leaves["scales"].T
        place = [8 * (row // 8) + [0, 4, 1, 5, 2, 6, 3, 7][row % 8] for row in range(len(scales))]
        codes, zeros = (read_fields(leaves[leaf], 4).T[place] for leaf in ("qweight", "qzeros"))
    else:
        codes, scales = read_fields(leaves["qweight"].T, bits), leaves["scales"].T
        zeros = read_fields(leaves["qzeros"], bits).T + (config["checkpoint_format"] == "gptq")
    group = torch.arange(codes.shape[1]) * scales.shape[1] // codes.shape[1]
    return (codes - zeros[:, group]) * scales.float()[:, group]


def float_tensors(folder):
    config, floats, packed = config_of(folder).get("quantization_config"), {}, {}
    for key, tensor in tensors_of(folder).items():
        module, _, leaf = key.rpartition(".")
        if leaf in PACKED_LEAVES:
            packed.setdefault(module, {})[leaf] = tensor
        else:
            floats[key] = tensor
    return floats | {f"{module}.weight": decode(leaves, config, module) for module, leaves in packed.items()}


def float_model(folder):
    """The model that the checkpoint stands for, with its weights decoded."""
    config, tensors = config_of(folder), float_tensors(folder)
    config.pop("quantization_config", None)
    if config["model_type"] in ("granitemoe", "gpt_oss"):
        restack_experts(tensors, interleaved=config["model_type"] == "gpt_oss")
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(folder / "generation_config.json", scratch)
        transformers.AutoConfig.for_model(**config).save_pretrained(scratch)
        save_file({key: t.contiguous() for key, t in tensors.items()}, f"{scratch}/model.safetensors", {"format": "pt"})
        return load_strictly(scratch)


def restack_experts(tensors, interleaved):
    for prefix in [
        key.removesuffix(".0.up_proj.weight") for key in tensors if key.endswith("experts.0.up_proj.weight")
    ]:
        count = sum(key.startswith(prefix) and key.endswith("up_proj.weight") for key in tensors)
        for leaf, suffix in (("weight", ""), ("bias", "_bias")) if interleaved else (("weight", ""),):
            gate, up, down = (
                torch.stack([tensors.pop(f"{prefix}.{expert}.{name}_proj.{leaf}") for expert in range(count)])
                for name in ("gate", "up", "down")
            )
            first = torch.stack([gate, up], 2).flatten(1, 2) if interleaved else torch.cat([gate, up], 1)
            if interleaved and leaf == "weight":
                first, down = first.mT, down.mT
            tensors |= {f"{prefix}.gate_up_proj{suffix}": first, f"{prefix}.down_proj{suffix}": down}


def load_strictly(folder, unused=()):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    assert not [key for key in info["unexpected_keys"] if not key.startswith(unused)]
    return model.requires_grad_(False)


def distance(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())
