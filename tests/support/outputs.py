"""Reading what rayquant wrote, with none of its code."""

import hashlib
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from pyarrow import parquet
from safetensors.torch import load_file, save_file
from tiny import factory_for

PACKED_LEAVES = {"weight_packed", "weight_scale", "weight_shape", "weight_zero_point"}
PACKED_LEAVES |= {"qweight", "qzeros", "scales", "g_idx", "scaled_zeros"}
PACKED_LEAVES |= {"weight_global_scale", "input_global_scale"}
# Their float linears are [in, out].
INPUT_MAJOR = {"gpt2", "gpt-sw3", "openai-gpt"}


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
    if "weight" in leaves:
        return leaves["weight"].float() * leaves["weight_scale"].float()
    if "weight_packed" in leaves and leaves["weight_packed"].dtype == torch.uint8:
        return read_fp4(leaves)
    if config["quant_method"] == "compressed-tensors":
        rows, columns = leaves["weight_shape"].tolist()
        codes, scales = read_fields(leaves["weight_packed"], bits)[:, :columns], leaves["weight_scale"]
        zeros = torch.full(scales.shape, 1 << (bits - 1))
        if "weight_zero_point" in leaves:
            zeros = read_fields(leaves["weight_zero_point"].T, bits).T[:rows]
    elif config["quant_method"] == "awq" and config["version"] != "gemm":
        codes, scales, zeros = read_gemv(leaves, config)
    elif config["quant_method"] == "awq":
        scales = leaves["scales"].T
        place = [8 * (row // 8) + [0, 4, 1, 5, 2, 6, 3, 7][row % 8] for row in range(len(scales))]
        codes, zeros = (read_fields(leaves[leaf], 4).T[place] for leaf in ("qweight", "qzeros"))
    else:
        codes, scales = read_fields(leaves["qweight"].T, bits), leaves["scales"].T
        zeros = read_fields(leaves["qzeros"], bits).T + (config["checkpoint_format"] == "gptq")
    group = torch.arange(codes.shape[1]) * scales.shape[1] // codes.shape[1]
    return (codes - zeros[:, group]) * scales.float()[:, group]


def read_fp4(leaves):
    codes = read_fields(leaves["weight_packed"], 4)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    scales = leaves["weight_scale"].float()
    scales = scales / leaves["weight_global_scale"] if "weight_global_scale" in leaves else 2 ** (scales - 127)
    return values * scales.repeat_interleave(values.shape[1] // scales.shape[1], 1)


def read_gemv(leaves, config):
    fields, size = read_fields(leaves["qweight"], 4), config["group_size"]
    if config["version"] == "gemv":
        groups = max(1, fields.shape[1] // size)
        return fields, leaves["scales"][:, :groups], read_fields(leaves["qzeros"], 4)[:, :groups]
    rows, columns = 4 * len(fields), fields.shape[1] // 4
    row, place = torch.arange(rows)[:, None], torch.arange(columns)
    column = place // 32 * 32 + 8 * (place % 4) + 2 * (place % 32 // 8) + place // 4 % 2
    codes = torch.empty(rows, columns, dtype=fields.dtype)
    codes[:, column] = fields[row // 4, place // 64 * 256 + row % 4 * 64 + place % 64]
    names = "scales", "scaled_zeros" if config["version"] == "llm-awq" else "qzeros"
    scales, offsets = (leaves[name][: max(1, columns // size)].T.float() for name in names)
    return codes, scales, (-offsets / scales).round()


def linear_tensors(folder):
    """With gpt-oss's `w13_*`, whose rows are gate's and up's in turn, and its `w2_*` named as linears."""
    tensors = {}
    for key, tensor in tensors_of(folder).items():
        if ".w13_" in key:
            tensors[key.replace(".w13_", ".gate_proj.")] = tensor[0::2]
            tensors[key.replace(".w13_", ".up_proj.")] = tensor[1::2]
        else:
            tensors[key.replace(".w2_", ".down_proj.")] = tensor
    return tensors


def float_tensors(folder):
    config, floats, packed = config_of(folder).get("quantization_config"), {}, {}
    for key, tensor in linear_tensors(folder).items():
        module, _, leaf = key.rpartition(".")
        if leaf in PACKED_LEAVES or tensor.dtype == torch.float8_e4m3fn:
            packed.setdefault(module, {})[leaf] = tensor
        else:
            floats[key] = tensor
    return floats | {f"{module}.weight": decode(leaves, config, module) for module, leaves in packed.items()}


def float_model(folder, **options):
    """The model that the checkpoint stands for, with its weights decoded."""
    config, tensors = config_of(folder), float_tensors(folder)
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
        part.pop("transformers_weights", None)
    if config["model_type"] in INPUT_MAJOR:
        packed = {key.rpartition(".")[0] for key in tensors_of(folder) if key.rpartition(".")[2] in PACKED_LEAVES}
        tensors |= {f"{module}.weight": tensors[f"{module}.weight"].T for module in packed}
    with tempfile.TemporaryDirectory() as scratch:
        for file in folder.glob("*.py"):
            shutil.copy(file, scratch)
        Path(scratch, "config.json").write_text(json.dumps(config))
        save_file({key: t.contiguous() for key, t in tensors.items()}, f"{scratch}/model.safetensors", {"format": "pt"})
        model, missing, unexpected = load(scratch, **options)
    # transformers has no way to load some families' experts from one linear each.
    for name in {name.rpartition(".")[0] for name in missing if ".experts." in name}:
        layer = re.search(r"\.\d+\.", name)[0]
        own = {key: tensors[key] for key in tensors if re.search(rf"{re.escape(layer)}(\w+\.)?experts\.\d+\.", key)}
        restack_experts(model.get_submodule(name), own)
        missing = {other for other in missing if not other.startswith(f"{name}.")}
        unexpected = {key for key in unexpected if not re.search(r"\.experts\.\d+\.", key)}
    assert not missing
    assert not unexpected
    return model


def restack_experts(module, tensors):
    prefix = next(iter(tensors)).partition(".experts.")[0]
    # Llama 4's module has none of the flags.
    is_transposed, is_concatenated = getattr(module, "is_transposed", True), getattr(module, "is_concatenated", True)
    for name, parameter in module.named_parameters():
        leaf = "bias" if name.endswith("bias") else "weight"
        parts = [
            torch.stack([tensors[f"{prefix}.experts.{expert}.{part}_proj.{leaf}"] for expert in range(len(parameter))])
            for part in name.partition("_proj")[0].split("_")
        ]
        stack = torch.cat(parts, 1) if is_concatenated else torch.stack(parts, 2).flatten(1, 2)
        parameter.copy_(stack.mT if is_transposed and leaf == "weight" else stack)


def load(folder, **options):
    factory = factory_for(transformers.AutoConfig.from_pretrained(folder, **options))
    model, info = factory.from_pretrained(folder, output_loading_info=True, **options)
    return model.requires_grad_(False), info["missing_keys"], info["unexpected_keys"]


def load_strictly(folder, unused=(), **options):
    model, missing, unexpected = load(folder, **options)
    assert not missing
    assert not [key for key in unexpected if not key.startswith(unused)]
    return model


def token_distances(found, wanted):
    return (found.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1)


def distance(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())
