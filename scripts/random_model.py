"""Write a checkpoint of a real model's widths with random weights, a layer at a time, and random rows for it.

python scripts/random_model.py qwen3-30b-a3b FOLDER --layers 2 --rows 128 --seq-len 2048
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SHAPES = {
    "llama-3-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    "deepseek-v3": {"model_type": "deepseek_v3", "first_k_dense_replace": 0},
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_tensor(name: str, shape: torch.Size) -> torch.Tensor:
    values = torch.randn(shape, device=DEVICE)
    if "norm" in name:
        values = (0.4 * values).exp()
    elif name.endswith("mlp.gate.weight"):
        # Routers with rows of unequal size send some experts many times the tokens of others.
        values *= (0.25 * torch.randn(shape[0], 1, device=DEVICE)).exp() * shape[-1] ** -0.5
    elif "embed" not in name:
        values *= 0.5 * shape[-1] ** -0.5 if len(shape) > 1 else 0.0
    return values.bfloat16().cpu()


def on_disk(name: str, shape: torch.Size) -> dict[str, torch.Size]:
    """Experts are released as one linear each."""
    block, _, stack = name.rpartition(".")
    if len(shape) < 3:
        return {name: shape}
    projections = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    each = torch.Size([shape[1] // len(projections), shape[2]])
    return {f"{block}.{expert}.{projection}.weight": each for expert in range(shape[0]) for projection in projections}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--seq-len", type=int, default=2048)
    args = parser.parse_args()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES[args.shape], num_hidden_layers=args.layers, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.save_pretrained(args.folder)
    files: dict[str, dict[str, torch.Size]] = {}
    for name, blank in model.state_dict().items():
        part = f"layer-{name.split('.')[2]}" if ".layers." in name else "outer"
        files.setdefault(f"{part}.safetensors", {}).update(on_disk(name, blank.shape))
    for file, shapes in files.items():
        save_file(
            {key: random_tensor(key, shape) for key, shape in shapes.items()}, args.folder / file, {"format": "pt"}
        )
    index = {"metadata": {}, "weight_map": {key: file for file, shapes in files.items() for key in shapes}}
    (args.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    rows = torch.randint(config.vocab_size, (args.rows, args.seq_len)).tolist()
    args.folder.with_suffix(".jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


if __name__ == "__main__":
    main()
