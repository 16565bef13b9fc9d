"""Quantize with another tool, on its own defaults. benchmark.py runs this with the Python that has the tool."""

import argparse
import json
import os
from pathlib import Path

import torch


def run_llmcompressor(args: argparse.Namespace, rows: list[dict]) -> None:
    if not torch.cuda.is_available():
        torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor  # its AWQ pins memory, which needs a GPU
    import datasets
    import llmcompressor
    import transformers
    from llmcompressor.modifiers import gptq, quantization
    from llmcompressor.modifiers.transform import awq

    steps = args.method.split("+")
    scheme = {
        "num_bits": args.bits,
        "group_size": args.group_size,
        "strategy": "group",
        "symmetric": not args.asymmetric,
    }
    last = (gptq.GPTQModifier if "gptq" in steps else quantization.QuantizationModifier)(
        config_groups={"linears": {"targets": ["Linear"], "weights": scheme}},
        ignore=["lm_head", r"re:.*\.gate$", "re:.*router.*"],
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    llmcompressor.oneshot(
        model=model,
        processor=transformers.AutoTokenizer.from_pretrained(args.model),
        recipe=[awq.AWQModifier(), last] if "awq" in steps else [last],
        dataset=datasets.Dataset.from_list(rows),
        num_calibration_samples=len(rows),
        max_seq_length=max(len(row["input_ids"]) for row in rows),
    )
    model.save_pretrained(args.out, save_compressed=True)


def run_gptqmodel(args: argparse.Namespace, rows: list[dict]) -> None:
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # on two cores it picks one worker, and then refuses that
    import gptqmodel
    from gptqmodel.quantization import config

    kind = config.AWQConfig if args.method == "awq" else config.GPTQConfig
    model = gptqmodel.GPTQModel.load(
        args.model, kind(bits=args.bits, group_size=args.group_size, sym=not args.asymmetric)
    )
    model.quantize(rows)
    model.save(args.out)


def main() -> None:
    tools = {"llmcompressor": run_llmcompressor, "gptqmodel": run_gptqmodel}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=tools)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--method", choices=["gptq", "awq", "awq+gptq"], required=True)
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--asymmetric", action="store_true")
    args = parser.parse_args()
    ids = [json.loads(line)["input_ids"] for line in args.calibration.read_text().splitlines()]
    tools[args.tool](args, [{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids])


if __name__ == "__main__":
    main()
